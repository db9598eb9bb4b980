from tensorrt_llm._fake import record

LEVELS = ("internal_error", "error", "warning", "info", "verbose", "debug", "trace")


class _Logger:
    def set_level(self, min_severity):
        assert min_severity in LEVELS
        record("set_level", level=min_severity)


logger = _Logger()

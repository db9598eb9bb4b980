from tensorrt_llm._fake import OLD

if OLD:
    __path__ = []  # so that disagg_auth is not found

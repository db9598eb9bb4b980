"""TensorRT-LLM as an engine. Its package is imported only once a worker starts.

    HTTP:           server.py  ->  TensorRT-LLM's own server, in this process
    gRPC, Dynamo:   load.py  ->  adapter.py (an `Engine`)  ->  its LLM API

`arguments.py` makes one set of arguments from the flags and the YAML file, for both.
"""

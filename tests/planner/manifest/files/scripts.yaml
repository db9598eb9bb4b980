apiVersion: nvidia.com/v1beta1
kind: DynamoGraphDeployment
metadata:
  name: scripts
spec:
  components:
    - name: Frontend
      type: frontend
      podTemplate:
        spec:
          containers:
            - name: main
              env: [{name: DYN_HTTP_PORT, value: "8080"}]
    - multinode:
        nodeCount: 2
      name: context
      type: prefill
      replicas: 3
      podTemplate:
        spec:
          containers:
            - name: exporter
              args: [--tp, "64"]
            - name: main
              env:
                - {name: TP, value: "16"}
                - {name: EXTRA, value: --page-size 64}
              resources:
                limits:
                  nvidia.com/gpu: '8'
              command: [/bin/bash, -euc]
              args:
                - |
                  # It's not this: python3 -m dynamo.sglang --tp 99
                  export NAME="acme/tiny-moe"
                  echo python3 -m dynamo.sglang --tp 98 > /dev/null
                  true && exec python3 -m dynamo.sglang \
                      --model-path "$NAME" --tp-size "${TP}" \
                      --data-parallel 16 --enable-dp-attention --enable-dp-lm-head \
                      --ep=16 $EXTRA \
                      --json-model-override-args '{"a": "b | c; d"}' \
                      --watchdog-timeout "$(echo "6""0")" \
                      --disaggregation-mode prefill \
                      --disaggregation-bootstrap-port 30001 2>&1 | tee log; echo --dp 97
    - name: generation
      type: decode
      podTemplate:
        spec:
          containers:
            - name: main
              command:
                - sh
                - -c
                - "python3 -m dynamo.sglang --model-path 'acme/tiny-moe'
                  --json-model-override-args \"{\\\"caf\u00e9\\\": 1}\"
                  --disable-radix-cache
                  --tp 2 --disaggregation-mode=decode --tp 4
                  --load-balance-method shortest_queue >/dev/null & wait"

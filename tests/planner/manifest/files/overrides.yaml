apiVersion: v1
kind: ConfigMap
metadata:
  name: engine
data:
  shared: |
    tensor_parallel_size: 4
    moe_expert_parallel_size: 4
    moe_tensor_parallel_size: 1
    enable_attention_dp: true
    kv_cache_config:
      dtype: fp8
      free_gpu_memory_fraction: 0.85
    cache_transceiver_config: {backend: UCX}
---
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata:
  name: overrides
spec:
  services:
    TRTLLMPrefillWorker:
      componentType: main
      resources: &resources
        requests:
          gpu: "4"
      envs:
        - {name: BATCH, value: "8"}
        - {name: ENGINE, value: /etc/engine/engine.yaml}
      extraPodSpec:
        volumes: &volumes
          - name: config
            configMap:
              name: engine
              items: [{key: shared, path: engine.yaml}]
        mainContainer:
          volumeMounts: [{name: config, mountPath: /etc/engine/}]
          command: [/bin/bash, -c]
          args:
            - |
              args=(
                --model-path acme/tiny-moe  # on the volume
                --disaggregation-mode prefill
                --disaggregation-strategy decode_first
                --extra-engine-args "$ENGINE"
                --override-engine-args "{\"max_batch_size\":${BATCH},\"tensor_parallel_size\":4}"
              )
              exec python3 -m dynamo.trtllm "${args[@]}"
    TRTLLMDecodeWorker:
      componentType: worker
      resources: *resources
      extraPodSpec:
        volumes: *volumes
        mainContainer:
          workingDir: /etc
          volumeMounts: [{name: config, mountPath: /etc/engine/engine.yaml, subPath: engine.yaml}]
          command: [python3]
          args:
          - -m
          - dynamo.trtllm
          - --model
          - acme/tiny-moe
          - --extra-engine-args
          - ./engine/engine.yaml
          - --tensor-parallel-size
          - "4"
          - --trtllm.cache_transceiver_config.backend
          - DEFAULT
          - --trtllm.max_batch_size
          - "256"
          - --disaggregation-mode
          - decode
---
apiVersion: v1
kind: Service
metadata: {name: overrides}

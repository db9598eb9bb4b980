# The decode worker is the prefill worker with a few keys replaced.
apiVersion: nvidia.com/v1alpha1
kind: DynamoGraphDeployment
metadata: {name: anchors, namespace: serving}
spec:
  envs:
    - {name: MODEL, value: acme/tiny-moe}
  services:
    web:
      componentType: frontend
      extraPodSpec:
        mainContainer:
          command: [python3, -m, dynamo.frontend, --enforce-disagg, --http-port=9001]
    autoscaler:
      componentType: planner
      replicas: 1
    first: &worker
      componentType: worker
      subComponentType: prefill
      replicas: &few 2
      multinode: &nodes
        nodeCount: 2
      resources:
        limits: &gpus
          gpu: 4  # a whole node
          custom: {rdma/ib: '4', rdma/shared: '4'}
        requests: *gpus
      extraPodSpec:
        mainContainer: &container
          image: acme/runtime:1
          command: &command [python3, -m, dynamo.vllm, -tp, "2"]
          args:
            - --model=$(MODEL)
            - --tensor_parallel_size=8
            # Hand-off
            - --is-prefill-worker
            - --enable-prefix-caching
            - --kv-transfer-config
            - &connector '{"kv_connector": "NixlConnector", "kv_role": "kv_both"}'
    second:
      <<: *worker
      subComponentType: decode
      extraPodSpec:
        mainContainer:
          <<: [*container]
          args: [--model, $(MODEL), --no-enable-prefix-caching, --pipeline-parallel-size, '4',
                 --kv-transfer-config, *connector, --data-parallel-size]
    cache:
      replicas: *few
      multinode: *nodes
      resources: {limits: *gpus}

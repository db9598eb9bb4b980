# docs/guides/deploy.md shows how to install the chart, and ../examples has a full set of values.

# Where you pushed the Dockerfile's image. It runs the proxies, and the cpu and sim engines.
image:
  repository: disagg-server
  tag: local
imagePullSecrets: []

# The chart never holds a key. Create this Secret yourself.
secret:
  name: ""  # by default, the release's name
  # It always needs handoff-key, and valkey-password with Valkey. List any others that it has:
  # api-keys, admin-key, monitor-key, hf-token, or shared-state for the URL of your own store.
  entries: []

# `proxy`, `workers`, each pool, each role and `valkey` also take these settings for their pods:
#   resources, env, envFrom, volumes, volumeMounts, imagePullPolicy, securityContext,
#   podSecurityContext, podLabels, podAnnotations, nodeSelector, affinity, tolerations,
#   priorityClassName and runtimeClassName.
# A variable or a volume replaces the chart's own of that name, such as the volume `models`.

proxy:
  replicas: 2
  # The proxy's config file. The chart adds the workers' Services, the models, the store and the
  # Secret's keys. Write any other key as ${NAME}, and set that variable in `env` or `envFrom`.
  config:
    hostname: 0.0.0.0  # "::" in an IPv6-only cluster
    port: 8000
    proxy:
      local_prefill: auto  # the recommended routing. Set it to null to choose other routers
      shutdown_grace: 10  # for every node to stop sending to this pod
      drain_timeout: 180  # as long as request_timeout, so that no request is cut
  service:
    type: ClusterIP
    port: 8000
    annotations: {}
  disruptionBudget:
    maxUnavailable: 1
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 4Gi}  # several times max_buffered_bytes

# What every pool starts from. A pool may set any of these again, and so may `context` and
# `generation`, here or in a pool, except for the first four. Lists add up, and mappings are merged.
workers:
  engine: cpu  # or sim, torch, trtllm, vllm, sglang
  model: ""  # a Hub name or a folder. Only cpu, sim and torch have a default
  servedModelName: ""  # the name that clients ask for. By default, `model`
  revision: ""  # change it whenever the weights or the engine's version change
  image: ""  # with its tag. Needed for any engine but cpu and sim
  replicas: 1
  # maxReplicas: 8  # KEDA then scales between `replicas` and this
  # gpus: 2  # for each pod. By default 1, or none for cpu and sim
  # tensorParallelSize: 2  # by default, `gpus`
  gpuResource: nvidia.com/gpu
  args: []  # more flags for the engine
  config: {}  # the config file of TensorRT-LLM or of our engines
  kvTransferConfig: {}  # vLLM's. By default, NixlConnector with the kv_role of each role
  kvEvents: false  # have vLLM or SGLang publish KV events
  checkSignatures: true  # false for a TensorRT-LLM too old to know internal_request_auth_key
  startupSeconds: 1800  # for downloading and loading the model
  # drainSeconds: 180  # for a stopping pod's requests. By default 60 for context, 180 for generation
  rollingUpdate: {maxUnavailable: 0, maxSurge: 1}  # swap these if no GPU is spare
  disruptionBudget: {}  # such as {maxUnavailable: 1}
  context: {}
  generation: {}

# A pool is a Deployment for each role, for one model and revision. With none, there is one named
# `default`, whose Deployments' names have no suffix.
pools: {}

# A store through which the proxies act as one. It keeps nothing on disk.
valkey:
  enabled: false
  image: valkey/valkey:9.0-alpine
  maxMemory: 512mb  # below its memory limit
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 1Gi}

# For the Prometheus Operator. It replaces the pods' prometheus.io annotations.
serviceMonitor:
  enabled: false
  labels: {}  # those that your Prometheus selects by
  endpoint:  # more fields of the endpoint, such as tlsConfig
    interval: 15s

ingress:
  enabled: false
  className: ""
  hosts: []
  tlsSecretName: ""
  annotations: {}  # for your controller's limits on time and size, and to switch its buffering off

httpRoute:
  enabled: false
  parentRefs: []
  hostnames: []
  timeouts:
    request: 0s  # none, since a gateway's default would cut long streams

# Scales each role that has maxReplicas to disagg_wanted_workers.
keda:
  enabled: false
  serverAddress: ""  # Prometheus's URL
  matchers: ""  # PromQL that picks this release's proxies. By default, their namespace and pod
  metadata: {}  # more settings of the trigger, such as authModes
  authenticationRef: {}
  behavior: {}  # the HorizontalPodAutoscaler's

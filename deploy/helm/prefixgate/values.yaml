# A release needs gateway.image and one pool. docs/deployment.md is the manual.

# The workers, in pools by name. Each pool starts from poolDefaults.
pools: {}
  # small:                              # prefixgate's own worker
  #   image: registry.example.com/prefixgate-worker:0.1.0
  #   model: HuggingFaceTB/SmolLM2-135M-Instruct
  # large:
  #   engine: vllm
  #   image: vllm/vllm-openai:v0.32.0
  #   model: Qwen/Qwen3-32B
  #   args: [--tensor-parallel-size=2]
  #   resources: {limits: {nvidia.com/gpu: 2}}
  #   labels: {gpu: h100}
  #   autoscaling: {enabled: true, maxReplicas: 16}
  # running:                            # workers that you already run
  #   service: {name: vllm, namespace: inference}   # and port, a name, if it has several
  #   apiKey: sk-worker-example         # default: this release's worker key

poolDefaults:
  # For every pool
  labels: {}            # on its workers' metrics and usage records, beside `pool`
  hourlyCost: null      # of one worker, for `prefixgate stats`
  role: both            # or prefill, or decode: see docs/kv-transfer.md
  # shortPrefillsFirst: true  # default: on for the pools that this chart runs
  cacheTokens: null     # these three are for engines that do not tell: see docs/engines.md
  eventsPort: null
  replayPort: null

  # For the pools that this chart runs
  engine: prefixgate    # or vllm
  image: ""             # for prefixgate, build deploy/docker/worker.Dockerfile
  model: ""             # a Hugging Face name, or a folder on a volume
  servedName: ""        # the name in requests; default: the model
  args: []              # more flags for the engine
  replicas: 2
  resources: {}         # ask for GPUs here
  # cacheEvents: true   # default: on for prefixgate's worker (a sliding window needs false), and
                        # off for vLLM, whose events give prompts to any pod that can reach it
  hostCacheGiB: 0       # vLLM's host tier, within resources' memory; prefixgate's sizes its own
  kvTransfer: false     # vLLM's NixlConnector, which any role but `both` turns on too
  cacheClaim: ""        # keeps downloaded models; without it, each new pod downloads its own
  sharedMemory: 8Gi     # the most that /dev/shm may hold, unless hostCacheGiB is set
  startupSeconds: 1800  # to download and load the model
  rollout:
    maxSurge: 1         # with no GPU to spare, set this to 0 and maxUnavailable to 1
    maxUnavailable: 0
    minReadySeconds: 10
    stopDelaySeconds: 30  # to hand over its cache, before SIGTERM; open requests then get 120 more
  autoscaling:          # needs KEDA, and monitoring.prometheusUrl
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    queuedSeconds: 2    # of waiting work for each worker
    openRequests: 32    # held or running, for each worker
    scaleDownSeconds: 600  # of low load before a worker goes, and between one and the next
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podSpec: {}           # nodeSelector, tolerations, affinity, runtimeClassName and the like

gateway:
  image: ""             # build deploy/docker/gateway.Dockerfile
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  service:
    type: ClusterIP     # the gateway speaks no TLS: put an Ingress in front of it
    port: 8000
    annotations: {}
  startupSeconds: 300
  rollout:
    maxSurge: 1
    maxUnavailable: 0
    minReadySeconds: 5
    stopDelaySeconds: 10  # before SIGTERM; open requests then get settings.timeouts.shutdown
  env: []
  volumes: []
  volumeMounts: []
  podAnnotations: {}
  podSpec: {}

# The gateway's settings, as in config.yaml. A change to tenants, pins or workers reaches running
# gateways, and any other change replaces them.
settings:
  tenants: []
    # - {name: acme, keys: [sk-acme-example], tokens_per_minute: 2000000}
  usage:
    output: stdout      # one JSON record a request, or none
  timeouts:
    shutdown: 120

# A Secret of yours with api-key, admin-key, worker-key, hash-secret and redis-password.
# Without it the chart generates them, and keeps them through upgrades.
existingSecret: ""
huggingFaceSecret: ""   # a Secret with `token`, for gated models and their tokenizers
imagePullSecrets: []    # such as [{name: my-registry}]

redis:
  urlSecret: ""         # a Secret with the `url` of your own Redis; the chart then runs none
  image: redis:7.2-alpine
  maxMemory: 768mb      # keep it under the memory limit
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  podSpec: {}

batches:                # the Files and Batches APIs, served by one more gateway with a volume
  enabled: false
  size: 50Gi
  storageClass: ""      # default: the cluster's
  existingClaim: ""

usageClaim: ""          # a ReadWriteMany claim: usage records then go there, not to stdout

networkPolicy:          # only gateways reach the workers and Redis
  enabled: true
  workerClients: []     # other peers that may reach the workers' HTTP port, such as Prometheus

monitoring:
  podMonitor: false     # these two need the Prometheus Operator
  alerts: false
  dashboard: false      # a ConfigMap for Grafana's sidecar
  labels: {}            # on all three, such as {release: kube-prometheus-stack}
  prometheusUrl: ""     # what KEDA queries
  job: ""               # the gateways' job label, if you scrape them without the PodMonitor

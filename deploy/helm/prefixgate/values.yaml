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
  engine: prefixgate    # or vllm, or sglang
  image: ""             # for prefixgate, build deploy/docker/worker.Dockerfile
  model: ""             # a Hugging Face name, or a folder on a volume
  servedName: ""        # the name in requests; default: the model
  args: []              # more flags for the engine
  replicas: 2
  resources: {}         # ask for GPUs here
  # cacheEvents: true   # default: on for prefixgate's worker (a sliding window needs false), and
                        # off for the others, whose events give prompts to any pod in reach
  hostCacheGiB: 0       # vLLM's or SGLang's host tier, within the pod's memory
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
    minReplicas: 1      # with 0, a request waits up to settings.queue.timeout for a worker
    maxReplicas: 8
    queuedSeconds: 2    # of waiting work for each worker
    openRequests: 32    # held or running, for each worker
    scaleDownSeconds: 600  # of low load before a worker goes, and between one and the next
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  spreadOver: []        # node labels, as for the gateway
  podSpec: {}           # nodeSelector, tolerations, affinity, runtimeClassName and the like

gateway:
  enabled: true         # false leaves only the picker
  image: ""             # build deploy/docker/gateway.Dockerfile; the picker runs it too
  replicas: 2
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, cpu: 600m}  # one uses a core at most
  spreadOver: [kubernetes.io/hostname, topology.kubernetes.io/zone]
  adminPort: null       # /admin and /metrics then move to this port, which no Service has
  serviceAccount:
    name: ""            # one of your own, which the chart then binds and does not create
    annotations: {}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  service:
    type: ClusterIP     # the gateway speaks no TLS: see ingress and httpRoute
    port: 8000
    annotations: {}
  startupSeconds: 300
  rollout:
    maxSurge: 1
    maxUnavailable: 0
    minReadySeconds: 5
    stopDelaySeconds: 10  # before SIGTERM; open requests then get settings.timeouts.shutdown
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSpec: {}

picker:                 # for a Gateway with the Inference Extension: see docs/picker.md
  enabled: false
  existingPool: ""      # an InferencePool of yours, in place of one for this release's pools
  requireKeys: true     # false, where the Gateway authenticates clients itself
  fallbacks: 2
  tls:
    enabled: true
    secret: ""          # with tls.crt and tls.key; default: self-signed
  replicas: 2
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, cpu: 600m}
  resources:
    requests: {cpu: 500m, memory: 1Gi}
  serviceAccount:
    name: ""
    annotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  podSpec: {}

httpRoute:              # to the InferencePool if there is a picker, and else to the gateway
  enabled: false
  parentRefs: []        # such as [{name: my-gateway, namespace: ingress}]
  hostnames: []
  annotations: {}

ingress:                # to the gateway; its annotations for streams are ingress-nginx's
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

commonLabels: {}        # on every object and pod

# For every pod and container. The gateway, the picker, a pool and Redis each take the same two
# values, whose fields replace these. A null removes one.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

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
tenantKeysSecret: ""    # for tenants with no `keys`: an entry by each one's name, with a key a line
huggingFaceSecret: ""   # a Secret with `token`, for gated models and their tokenizers
imagePullSecrets: []    # such as [{name: my-registry}]

redis:
  urlSecret: ""         # a Secret with the `url` of your own Redis; the chart then runs none
  image: redis:7.2-alpine
  maxMemory: 768mb      # keep it under the memory limit
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 1Gi}
  podLabels: {}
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
  proxies: []           # with a picker: your Gateway's pods, which alone may call it

monitoring:
  podMonitor: false     # these two need the Prometheus Operator
  alerts: false
  dashboard: false      # a ConfigMap for Grafana's sidecar
  labels: {}            # on all three, such as {release: kube-prometheus-stack}
  prometheusUrl: ""     # what KEDA queries
  job: ""               # the gateways' job label, if you scrape them without the PodMonitor

# The gateway's settings, each at its default:  prefixgate serve --config config.yaml
# Flags override environment variables, which override this file. See docs/configuration.md.
# Times are in seconds.

host: 127.0.0.1  # 0.0.0.0 accepts connections from other machines
port: 8000       # 0 picks a free port
admin_port: null # serves /admin and /metrics, which `port` then does not
processes: 1     # gateways that share the port; more than one needs Redis

workers:
  # - http://127.0.0.1:8100      # a URL is enough: the rest is asked of the worker
  # - url: http://127.0.0.1:8101
  #   name: gpu-1                # shown in headers and metrics; host:port if left out
  #   labels: {gpu: h100, provider: acme}  # your own, for `prefixgate stats --by gpu,provider`
  #   hourly_cost: 2.5           # in any one currency, for the same
  #   api_key: sk-example        # sent to this worker as a bearer token
  #   role: both                 # or prefill, or decode: see docs/kv-transfer.md
  #   short_prefills_first: false  # true for a vLLM with --long-prefill-token-threshold
  #   cache_tokens: 400000       # the size of its KV cache
  #   events_port: 5557          # its cache events and their replay, if it is too old to tell
  #   replay_port: 5558
worker_api_key: null  # for every worker without an api_key of its own

api_key: null    # clients' key, where one tenant is enough
tenants:         # each has its own keys, limits and cache: see docs/tenants.md
  # - name: acme
  #   keys: [sk-example-key]
  #   keys_file:  # a file of more keys, one a line; read again when it changes
  #   requests_per_minute: 600
  #   tokens_per_minute: 2000000
  #   max_concurrency: 64
  #   max_priority: 0
  #   cache_group: partners      # tenants of one group share their cache
  #   models: [my-model]         # the only ones that it may use; default: all
admin_key: null  # for /admin and /metrics
allow_public_without_keys: false  # true lets a gateway with no keys listen beyond loopback
allow_shared_caches: false        # true lets tenants share an engine that takes no cache salt
pass_headers: []  # clients' headers that reach workers, besides those of the APIs
cors_origins: []  # web pages that may call the API, such as https://app.example.com

pins:            # prompts kept in every worker's cache: see docs/fleet.md
  # - system: You are a careful assistant. Check each fact, and say so when you are not sure.
  #   model: my-model            # default: each worker's own
  #   tenants: [acme]            # default: all

tokenizer: null  # a Hugging Face name or a folder; null uses the model that the workers name
models:          # where a model's workers do not tell enough: see docs/matching.md
  # - name: my-model
  #   tokenizer: /models/my-model
  #   chat_template: "{{ messages[0].content }}"  # or a file, as for vLLM's --chat-template
  #   aliases: [claude-sonnet-4-5]                # other names that clients may give
  #   scales_to_zero: true                        # with no worker, its requests wait for one
policy: prefix   # docs/policies.md lists the others
secret: null     # keys the block hashes; gateways that share a Redis need the same one

discovery:
  dns: []       # URLs whose host resolves to every worker, such as http://vllm.default.svc:8000
  kubernetes:   # Services whose pods are workers: see docs/fleet.md
  # - service: vllm
  #   namespace: models          # default: the gateway's own
  #   port: http                 # the port's name, where the Service has several
  #   labels: {gpu: l40s}        # and any other field of a worker but url and name
  inference_pools: []  # by name, or with `name`, `namespace` and such fields: see docs/picker.md
  interval: 5   # between DNS look-ups, and after a failure of any kind

queue:                  # requests that wait in the gateway; each model has its own queue
  max_wait: 50          # then a waiting request is overdue; 0 turns all holding off
  ttft: 2               # your targets for the first token, and for each later one: the default
  tpot: 0.1             # policy serves as many requests within them as it can
  timeout: 120          # then a held request gets 503
  max_requests: 10000   # past either limit, one gets 429
  max_bytes: 536870912

redis:
  url: null             # such as redis://127.0.0.1:6379; null keeps the tree in this process
  cluster: false        # the URL is one node of a cluster
  sentinels: []         # host:port of each; the URL's host is then the primary's name
  sentinel_password: null
  namespace: default    # gateways share a tree when they share a namespace
  sync_interval: 0.025  # between exchanges with Redis; no request waits for one
  timeout: 1            # for one exchange
  lease: 3              # how long a silent gateway's load still counts

tree:
  block_size: 16                 # tokens in a hashed block, whatever size the workers use
  default_cache_tokens: 1000000  # assumed for a worker that does not tell its cache size
  max_idle: 3600                 # a prefix unused for this long is forgotten

health:
  interval: 1  # between probes of each worker
  timeout: 5   # for one probe
  failures: 3  # this many in a row take a worker out of service
  cooldown: 5  # rest for a worker that keeps failing requests; doubles as it fails more
  stall: 15    # a worker that has requests and shows no life for this long is stuck

timeouts:
  connect: 3        # to open a connection to a worker
  first_byte: 1800  # until a stream's first output, or for all of an unstreamed response
  idle: 120         # of silence within a stream, unless its engine is seen to compute
  body: 60          # for a client to send its whole request; then it gets a 408
  shutdown: 120     # for open requests to finish after SIGTERM or Ctrl-C

picker:                     # for `prefixgate picker`: see docs/picker.md
  port: 9002                # Envoy's ext_proc
  health_port: 9003         # gRPC health, without TLS
  tls: true
  certificate_folder: null  # with tls.crt and tls.key; null makes a self-signed one
  fallbacks: 2              # named after the first choice; 0 for a proxy that takes only one

batch:                       # the Files and Batches APIs: see docs/batch.md
  folder: null               # where files and batches are kept; null turns the APIs off
  owner_url: null            # on other replicas: the gateway that has the folder
  tenant_bytes: 10737418240  # 10 GiB of stored files for each tenant

usage:                 # one record a request, with no prompt text: see docs/usage.md
  output: folder       # or stdout, or none
  folder: null         # null is prefixgate/usage in $XDG_STATE_HOME, or else in ~/.local/state
  max_bytes: 1073741824  # 1 GiB in the folder; then the oldest files go
  block_hashes: false  # true makes the log a trace for `prefixgate simulate`

tracing:
  endpoint: null  # an OpenTelemetry collector's OTLP/HTTP address, such as http://collector:4318

limits:
  body_bytes: 33554432              # 32 MiB; a larger request gets a 413
  tokenizer_cache_bytes: 134217728  # 128 MiB of text that is already tokenized
  attempts: 3                       # workers tried for one request

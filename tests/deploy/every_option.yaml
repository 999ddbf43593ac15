# Every kind of pool and every option that can be on together.
gateway:
  image: prefixgate-gateway:test
  service: {type: NodePort, port: 80, annotations: {example.com/note: "a: b"}}
  env: [{name: TZ, value: UTC}]
  podAnnotations: {example.com/note: "true"}
pools:
  own:
    image: prefixgate-worker:test
    model: org/small
    replicas: 1
    args: [--cache-tokens=4096]
    cacheEvents: false
    rollout: {maxSurge: 0, maxUnavailable: 1, stopDelaySeconds: 0}
    volumes: [{name: pins, configMap: {name: pins}}]
    volumeMounts: [{name: pins, mountPath: /pins}]
  large:
    cacheEvents: true
    engine: vllm
    image: vllm:test
    model: org/large
    servedName: 'a "large" \ {model}: #1'
    resources: {limits: {nvidia.com/gpu: 2}}
    labels: {gpu: h100, spot: "no"}
    hourlyCost: 2.5
    cacheClaim: models
    podSpec: {nodeSelector: {gpu: h100}, tolerations: [{key: gpu, operator: Exists}]}
    autoscaling: {enabled: true, queuedSeconds: 0.5}
  running:
    service: {name: sglang, namespace: elsewhere, port: api}
    apiKey: sk-running-example
    cacheTokens: 4000000
    eventsPort: 6000
settings:
  tenants: [{name: acme, keys: ["12345678", "sk: #'\"{{x}}"], tokens_per_minute: 2000000}]
  pins: [{system: "Line one\nLine two: é"}]
  timeouts: {shutdown: 300.5}
  batch: {tenant_bytes: 21474836480}
huggingFaceSecret: hugging-face
imagePullSecrets: [{name: registry}]
batches: {enabled: true, storageClass: fast}
usageClaim: usage
networkPolicy:
  workerClients: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
monitoring:
  podMonitor: true
  alerts: true
  dashboard: true
  labels: {release: prometheus}
  prometheusUrl: http://prometheus.monitoring:9090

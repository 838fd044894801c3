# These defaults serve the built-in tiny model on two CPU workers. values-gpu.yaml serves 7.2b on NVIDIA cards.

image:
  repository: skein
  # Default: the chart's appVersion. Pools whose backend is cuda add "-cuda".
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # The default model, as `skein serve --model` takes it: tiny, a size such as 7.2b, OWNER/REPO/FILE, or a path under
  # /models. NAME= before it gives it that name, and @COMMIT after a size keeps it from moving to newer weights.
  name: tiny
  # A volume source that is mounted read-only at /models, such as
  # {persistentVolumeClaim: {claimName: models, readOnly: true}}. Without readOnly, a kubelet changes its group.
  volume: {}
  # A volume source that keeps downloads. Default: an emptyDir, so that each new coordinator pod downloads again.
  cache: {}
  # A Secret with the key HF_TOKEN.
  tokenSecret: ""

# Further models, which share the workers and the volumes above. Each has a name, a source, and any other keys of the
# settings file's [[models]], such as {name: small, source: 1.5b, quant: int8, slots: 64}. One with a base is an adapter.
extraModels: []

# Where saved states go.
states:
  # volume or s3.
  store: volume
  volume:
    size: 10Gi
    # Default: the cluster's own.
    storageClass: ""
    existingClaim: ""
    # Several coordinators need ReadWriteMany. With existingClaim, this says what that claim has.
    accessMode: ReadWriteOnce
  s3:
    # s3://BUCKET/PREFIX
    url: ""
    region: ""
    # For a store that is not AWS.
    endpoint: ""
    # A Secret with AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. Without one, the service account's role is used.
    existingSecret: ""

keys:
  # A Secret with api-keys, admin-key and cluster-token. Each line of api-keys is a key, and perhaps its owner's name.
  # Default: one is generated, and then kept.
  existingSecret: ""

# TLS on the API and on every link. Probes and metrics stay plain, on their own port.
tls:
  enabled: false
  # Let in only callers that have a certificate from the same authority, clients included.
  mutual: false
  # A Secret with ca.crt, tls.crt and tls.key, for server and client use, that names the API's Service as
  # NAME.NAMESPACE.svc. Default: one is generated for ten years, and then kept.
  existingSecret: ""

timeouts:
  # How long a pod may take to finish or hand over its streams. Its grace period is 15 seconds longer.
  drainSeconds: 90
  # How long requests wait while there is no pipeline. It must cover a replacement worker's start and load.
  pipelineSeconds: 120

# "[::]" on an IPv6 cluster.
listenAddress: 0.0.0.0

logs:
  level: info
  format: json

traces:
  # An OTLP collector's gRPC port, such as http://collector.observability:4317.
  endpoint: ""
  # The share of requests that are traced, of those whose client has not decided.
  sampleRatio: 0.1

service:
  type: ClusterIP
  port: 7450
  annotations: {}

serviceAccount:
  # For the coordinator, such as a role that opens the bucket.
  annotations: {}

coordinator:
  # With more than one, an upgrade or a node's drain refuses no request. They need a state store that they can share.
  replicas: 1
  # Any other options of `skein serve`, such as {stages: 2, slots: 128}.
  settings: {}
  resources:
    requests: { cpu: 250m, memory: 256Mi }
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # Default: several coordinators spread over nodes and zones, where they can.
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  # Merged over the pod's security context, such as {supplementalGroups: [44]}.
  podSecurityContext: {}

# One Deployment of workers for each key. A pool takes what it does not set from poolDefaults.
pools:
  cpu:
    backend: cpu
    replicas: 2
    resources:
      requests: { cpu: 250m, memory: 256Mi }
      # A CPU worker offers as much memory as this limit leaves it.
      limits: { memory: 1Gi }

poolDefaults:
  enabled: true
  # cuda for NVIDIA cards, wgpu for others, or cpu.
  backend: cpu
  replicas: 1
  # A whole image reference, in place of the one above.
  image: ""
  # Any other options of `skein worker`, such as {memory: 20GiB}.
  settings: {}
  resources: {}
  weightCache:
    size: 32Gi
    # A volume source that outlives a pod, and that pods may share. Default: an emptyDir, which outlives a crash.
    volume: {}
  autoscaling:
    # none, hpa or keda. Both follow the requests that are queued or running, as Prometheus has scraped them.
    mode: none
    # Enough workers to hold the model. It is raised to `stages`, if the coordinator's settings have that.
    minReplicas: 1
    maxReplicas: 8
    requestsPerWorker: 64
    scaleDownSeconds: 300
    # For keda, such as http://prometheus-operated.monitoring:9090.
    prometheusAddress: ""
  env: []
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  podSecurityContext: {}

# Lets evictions take one worker at a time, and one of several coordinators.
podDisruptionBudget:
  enabled: true

# Only this release's pods may reach a worker. The lists are NetworkPolicy peers, and an empty one lets everyone in.
networkPolicy:
  enabled: true
  # Who may reach the API. Default: the pods of this namespace.
  clients:
    - podSelector: {}
  # Who may reach probes and metrics. Default: the pods of any namespace.
  monitors:
    - namespaceSelector: {}

monitoring:
  # For the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  interval: 15s
  # Those by which your Prometheus selects ServiceMonitors and rules, such as {release: kube-prometheus-stack}.
  labels: {}

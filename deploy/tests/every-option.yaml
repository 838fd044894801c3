# On top of values-gpu.yaml.
image: { repository: registry.example/skein, tag: "1", pullSecrets: [registry] }
model:
  name: /models/rwkv7-g1-7.2b.pth
  volume: { persistentVolumeClaim: { claimName: models } }
  cache: { persistentVolumeClaim: { claimName: downloads } }
  tokenSecret: hub
extraModels:
  - { name: draft, source: /models/draft.gguf, quant: int8, stages: 3, cache-slots: 0, temperature: 0.7 }
states:
  store: s3
  s3: { url: "s3://states/skein", region: here, endpoint: "http://store.example:9000", existingSecret: store }
keys: { existingSecret: our-keys }
tls: { enabled: true, mutual: true, existingSecret: our-certificate }
listenAddress: "[::]"
traces: { endpoint: "http://collector.example:4317", sampleRatio: 1 }
service: { type: NodePort, port: 443, annotations: { team: models } }
serviceAccount: { annotations: { role: states } }
coordinator:
  replicas: 2
  settings: { stages: 2, max-queued-tokens: 16777216, settle-time: 0.5, log-prompts: true, insecure: false }
  podLabels: { team: models }
  env: [{ name: HF_ENDPOINT, value: "https://hub.example" }]
pools:
  nvidia:
    settings: { memory: 20GiB }
    autoscaling: { mode: hpa }
    nodeSelector: { card: large }
    weightCache: { volume: { persistentVolumeClaim: { claimName: weights } } }
    topologySpreadConstraints: [{ maxSkew: 1, topologyKey: zone, whenUnsatisfiable: ScheduleAnyway }]
  amd:
    enabled: true
    autoscaling: { mode: keda, prometheusAddress: "http://prometheus.example:9090" }
    podSecurityContext: { supplementalGroups: [44] }
networkPolicy: { clients: [] }
monitoring: { serviceMonitor: true, alerts: true, dashboard: true, labels: { release: prometheus } }

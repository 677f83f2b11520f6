# Build both from deploy/Dockerfile. An empty tag is the chart's appVersion. Keep the quotes.
images:
  service: collsynth
  agent: collsynth-agent
  tag: ""
  pullSecrets: []

# Secrets that you create, so that none passes through Helm's values.
secrets:
  # `url`: a Postgres URL.
  database: collsynth-database
  # `tokens`: lines of ROLE TOKEN. `agent-token`: the agents' token among them.
  tokens: collsynth-tokens
  # `tls.crt`, `tls.key` and `ca.crt`, for the name RELEASE.NAMESPACE.svc.
  tls: collsynth-tls

# An OTLP/gRPC receiver of traces, such as http://collector:4317.
otlpEndpoint: ""

# Lets a drain take only one server and one worker at a time.
disruptionBudgets: true

# For the Prometheus Operator. It reads the metrics with the agents' token.
serviceMonitor:
  enabled: false
  labels: {}

# In each component, `env`, `volumes` and `volumeMounts` are written as in a pod, and add to the chart's.
server:
  replicas: 2
  arguments: []
  serviceAnnotations: {}
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}

worker:
  replicas: 2
  # Above `replicas`, an autoscaler adds workers while they are busy.
  maxReplicas: 0
  arguments: [--quick-slots=1, --deep-slots=2, --solver-memory=6G]
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  resources:
    # (2 x quick slots + deep slots) x solver memory, and 1Gi for the worker itself.
    requests: {cpu: "4", memory: 25Gi}

agent:
  enabled: true
  arguments: []
  podAnnotations: {}
  env: []
  volumes: []
  volumeMounts: []
  # On the node. A pod that mounts it, and sets COLLSYNTH_JOB_DIR to its jobs/ID, reads its plans
  # without a call to the server.
  stageDir: /run/collsynth
  # Without it the driver may hide other pods' processes, and the agent would time plans on busy GPUs.
  hostPID: true
  # Gives the agent sight of all GPUs, and reserves none.
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

# Build both from deploy/Dockerfile. An empty tag is the chart's appVersion.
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

server:
  replicas: 2
  arguments: []
  resources:
    requests: {cpu: 500m, memory: 1Gi}

worker:
  replicas: 2
  # Above `replicas`, an autoscaler adds workers while they are busy.
  maxReplicas: 0
  arguments: [--quick-slots=2, --deep-slots=2, --solver-memory=8G]
  resources:
    requests: {cpu: "4", memory: 8Gi}

agent:
  enabled: true
  arguments: []
  # On the node. A pod that mounts it, and sets COLLSYNTH_JOB_DIR to its jobs/ID, reads its plans
  # without a call to the server.
  stageDir: /run/collsynth
  # Gives the agent sight of all GPUs, and reserves none.
  runtimeClassName: nvidia
  nodeSelector:
    nvidia.com/gpu.present: "true"
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 50m, memory: 128Mi}

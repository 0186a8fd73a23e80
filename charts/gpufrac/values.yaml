# The comment above each value is its entry in the manual's reference: run `make reference` after a change.

image:
  # Required: where you pushed the result of `make image`.
  repository: ""
  # Empty means the chart's version. Quote a tag that looks like a number.
  tag: ""
  # The pull policy of all three programs' containers.
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# Who installed NVIDIA's driver: `gpu-operator`, `host` or `gke`. It fills in `nodes.selector`, `nodes.driverRoot`,
# `nodes.nvidiaCtk` and `nodes.nvidiaCdiHook` where they are empty.
platform: gpu-operator
# Grants the SecurityContextConstraints that the pods need. Helm also does so when it finds OpenShift's API.
openshift: false
# Adds the ResourceQuota that GKE demands for the system priority classes. The platform `gke` always has it.
priorityQuota: false

nodes:
  # The labels of the GPU nodes. They replace the platform's, so under the GPU Operator keep
  # `nvidia.com/gpu.deploy.client: "true"` among them, for driver upgrades.
  selector: {}
  # Narrows the selector.
  affinity: {}
  # Every taint by default, since no GPU pod can start or end without the plugin.
  tolerations:
  - operator: Exists
  # For the plugin and the MPS supervisor.
  priorityClassName: system-node-critical
  # The host's directory that NVIDIA's driver is installed under.
  driverRoot: ""
  # The host's path of `nvidia-ctk`.
  nvidiaCtk: ""
  # The host's path of `nvidia-cdi-hook`.
  nvidiaCdiHook: ""
  # The kubelet's root directory.
  kubeletDir: /var/lib/kubelet
  # Where the container runtime reads CDI specs.
  cdiDir: /var/run/cdi
  # For hosts that mount `kubeletDir` with `noexec`: a directory for the hook alone, such as `/opt/gpufrac-hook`.
  hookDir: ""
  # Evicts gpufrac's workloads when the GPU Operator upgrades the driver. This lets both DaemonSets evict any pod.
  drainOnDriverUpgrade: false

# The node policy, or the configuration of NVIDIA's device plugin: inline, or with `--set-file policy=FILE`. A change
# restarts nothing. Helm does not check it, so run `gpufrac policy check` first.
policy: null

# For the plugin and the controller: `debug`, `info`, `warning` or `error`.
logLevel: info

plugin:
  # Lets time-sliced containers burst. Each then gets a socket through which it could stop MPS on its node.
  timeSlicedBurst: false
  # Offers time-slicing on GPUs that cannot limit a container's memory.
  allowUnenforced: false
  # Publishes the MIG instances that exist. First stop whatever else serves them.
  mig: false
  # Restarts a container that has lost its GPU context.
  restartEvicted: true
  # Withholds a GPU on an NVSwitch until the fabric manager has registered it.
  waitForFabric: true
  # The slots of each GPU in a cluster without consumable capacity, 1 to 32.
  fallbackSlots: 8
  # How long an unhealthy GPU must show no fault before it takes shares again.
  healthRecoverySeconds: 120
  # How long a share must use no compute before its claim says that it is idle.
  idleAfterSeconds: 60
  # The Xids that do not make a GPU unhealthy, such as `[13, 31, 43]`. A list replaces the plugin's own, and an empty
  # one keeps it.
  applicationXids: []
  # `misc` or `dmem`, which is then taken on trust. Empty means that the plugin detects and checks it.
  cgroupBackend: ""
  # How many nodes upgrade their plugin at once.
  maxSurge: 10%
  # The plugin container's requests and limits.
  resources:
    requests: {cpu: 25m, memory: 96Mi}
  # More annotations for the plugin's pods.
  podAnnotations: {}
  # More arguments for `gpufrac plugin`, after the chart's own. `$(NAME)` is not expanded.
  extraArgs: []
  # More entries for the plugin's `env`, such as other `OTEL_*` variables.
  extraEnv: []

mps:
  # Keeps the MPS DaemonSet as it is through upgrades. Empty means `image.tag`.
  imageTag: ""
  # MPS servers run in this container, so a memory limit can end their clients' work.
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  # More annotations for the MPS pods.
  podAnnotations: {}
  # More arguments for `gpufrac mps`.
  extraArgs: []
  # More entries for its `env`.
  extraEnv: []

controller:
  # A disruption budget lets one replica be evicted at a time.
  replicas: 2
  # GPU sizes for portions, as `SIZE[,LABEL=VALUE...]`, for node pools that may have no nodes.
  gpuMemory: []
  # The taints, as `KEY[:EFFECT]`, that translated pods tolerate.
  tolerate: [nvidia.com/gpu]
  # A label selector for the namespaces whose annotations and resource names are translated. Empty means all.
  translateNamespaces: ""
  # Translates HAMi's resource names, such as `nvidia.com/gpumem`.
  translateHami: false
  # Other names for HAMi's resources, such as `{count: nvidia.com/vgpu}`.
  hamiResources: {}
  # Translates a plain `nvidia.com/gpu` into a claim for a whole GPU.
  translateWholeGpus: false
  # Translates names like `nvidia.com/mig-3g.40gb` into claims for MIG instances.
  translateMig: false
  # Whether pods prefer GPUs in use as far as CPU and RAM allow (`auto`) or always (`pack`), prefer idle ones
  # (`spread`), or have no preference (`none`).
  placement: auto
  # Applies the placement to nodes only, so that claims have no `firstAvailable` for it.
  plainClaims: false
  # Has pods without a GPU prefer nodes where they leave no GPU short of CPU or RAM.
  steerOtherPods: false
  # How long a generated ResourceClaimTemplate must be unused before it is deleted.
  templateGraceSeconds: 600
  # Whether the controller evicts pods to make room: `on`, `dry-run` or `off`. Only `on` grants it the right to.
  preemption: "on"
  # Also moves pods to other GPUs, when a waiting pod then fits.
  defragment: false
  # Other schedulers whose pods may evict and be evicted.
  preemptSchedulers: []
  # Lets the pods that Kueue admitted evict and be evicted.
  preemptKueue: false
  # Lets whoever may patch a pod resize its share. The controller then gets the right to create and allocate claims.
  resize: true
  # The CAs, in PEM, of the client certificate that the API server presents to webhooks. With this, the admission
  # port refuses every other client.
  clientCa: ""
  # The names that this client certificate may have. It is required beside `clientCa`.
  clientNames: []
  # Makes a NetworkPolicy that lets only these peers reach the admission port, such as
  # `[{ipBlock: {cidr: 10.0.0.0/28}}]`.
  admitFrom: []
  # For a control plane that cannot reach pods' addresses, as on EKS with an overlay network. Each replica then needs
  # a node of its own.
  hostNetwork: false
  # `ClusterFirst`, `ClusterFirstWithHostNet` or `Default`. Empty means the cluster's DNS, with `hostNetwork` too.
  dnsPolicy: ""
  # For admission. With `hostNetwork`, it must be free on the node.
  port: 9443
  # For probes and metrics. With `hostNetwork`, it must be free on the node.
  statusPort: 9411
  # The nodes that the controller may run on.
  nodeSelector: {}
  # The controller's affinity. Replicas prefer different nodes in any case.
  affinity: {}
  # The controller needs a toleration if every node has a GPU taint.
  tolerations: []
  # The controller's PriorityClass.
  priorityClassName: system-cluster-critical
  # The controller container's requests and limits.
  resources:
    requests: {cpu: 25m, memory: 96Mi}
  # More annotations for the controller's pods.
  podAnnotations: {}
  # More arguments for `gpufrac controller`.
  extraArgs: []
  # More entries for its `env`.
  extraEnv: []

certManager:
  # Has cert-manager issue the webhooks' certificate and inject its CA. Otherwise the controller makes and renews
  # its own.
  enabled: false
  # An issuer that fills in `ca.crt`, such as `{kind: ClusterIssuer, name: internal}`. Empty makes a CA for ten years.
  issuerRef: {}

tracing:
  # An OTLP collector, such as `http://collector.monitoring:4318`. Empty exports nothing. For `http/protobuf` over
  # `https`, its certificates need the key usage and key identifiers that RFC 5280 demands.
  endpoint: ""
  # `http/protobuf` or `grpc`.
  protocol: http/protobuf

monitoring:
  # Makes a PodMonitor, for the Prometheus Operator.
  podMonitor: false
  # Makes a PrometheusRule with the alerts.
  alerts: false
  # Makes a PrometheusRule with the hourly totals that keep `gpufrac usage` quick.
  usage: false
  # Makes a PrometheusRule that shows gpufrac's pods to OpenCost and to DCGM dashboards.
  compatibility: false
  # Makes a ConfigMap with the Grafana dashboard.
  dashboard: false
  # Labels for the PodMonitor and the rules, by which your Prometheus selects them.
  labels: {}
  # Labels for the dashboard's ConfigMap, by which Grafana's sidecar finds it.
  dashboardLabels:
    grafana_dashboard: "1"

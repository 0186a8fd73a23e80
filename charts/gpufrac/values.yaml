# docs/values.md describes each value.

image:
  # Required: where you pushed the result of `make image`.
  repository: ""
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Who installed the NVIDIA driver: gpu-operator, host or gke.
platform: gpu-operator
# Grants the SecurityContextConstraints that the pods need. Helm also does so when it finds OpenShift's API.
openshift: false
# The ResourceQuota that GKE demands for the system priority classes. The platform gke always has it.
priorityQuota: false

# The GPU nodes, where the plugin and the MPS supervisor run. What is empty comes from platforms/.
nodes:
  selector: {}
  affinity: {}
  tolerations:
  - operator: Exists
  priorityClassName: system-node-critical
  driverRoot: ""
  nvidiaCtk: ""
  nvidiaCdiHook: ""
  kubeletDir: /var/lib/kubelet
  cdiDir: /var/run/cdi
  # For hosts that mount kubeletDir noexec: a directory for the hook alone, such as /opt/gpufrac-hook.
  hookDir: ""
  # Evict gpufrac's workloads when the GPU Operator upgrades the driver. Lets both DaemonSets evict any pod.
  drainOnDriverUpgrade: false

# A SharingPolicy or the NVIDIA device plugin's configuration: inline, or with --set-file policy=FILE.
policy: null

logLevel: info

plugin:
  timeSlicedBurst: false
  allowUnenforced: false
  # Publishes the MIG instances that exist. First stop whatever else serves them.
  mig: false
  restartEvicted: true
  waitForFabric: true
  fallbackSlots: 8
  healthRecoverySeconds: 120
  idleAfterSeconds: 60
  # Xids that do not make a GPU unhealthy. Empty means the plugin's own list.
  applicationXids: []
  cgroupBackend: ""
  maxSurge: 10%
  resources:
    requests: {cpu: 25m, memory: 96Mi}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

mps:
  # Keeps the MPS DaemonSet as it is through upgrades. Empty means image.tag.
  imageTag: ""
  resources:
    requests: {cpu: 10m, memory: 64Mi}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

controller:
  replicas: 2
  gpuMemory: []
  tolerate: [nvidia.com/gpu]
  translateNamespaces: ""
  translateHami: false
  hamiResources: {}
  translateWholeGpus: false
  translateMig: false
  placement: auto
  plainClaims: false
  steerOtherPods: false
  templateGraceSeconds: 600
  # on, dry-run or off. Only with on does the controller get the right to evict pods.
  preemption: "on"
  defragment: false
  preemptSchedulers: []
  preemptKueue: false
  # Lets whoever may patch a pod resize its share. The controller then gets the right to create and allocate claims.
  resize: true
  # The CAs, in PEM, and the names of the client certificate that the API server presents to webhooks, if it does.
  clientCa: ""
  clientNames: []
  # Makes a NetworkPolicy that lets only these peers reach the admission port, such as [{ipBlock: {cidr: 10.0.0.0/28}}].
  admitFrom: []
  # For a control plane that cannot reach pods' addresses, as on EKS with an overlay network.
  hostNetwork: false
  # Empty means the cluster's DNS, with hostNetwork too.
  dnsPolicy: ""
  port: 9443
  statusPort: 9411
  nodeSelector: {}
  affinity: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 25m, memory: 96Mi}
  podAnnotations: {}
  extraArgs: []
  extraEnv: []

certManager:
  # Otherwise the controller makes and renews its own certificate.
  enabled: false
  # Empty means a CA of the chart's own.
  issuerRef: {}

tracing:
  endpoint: ""
  protocol: http/protobuf

monitoring:
  podMonitor: false
  alerts: false
  usage: false
  compatibility: false
  dashboard: false
  labels: {}
  dashboardLabels:
    grafana_dashboard: "1"

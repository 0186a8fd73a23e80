# Values for JupyterHub's Helm chart. Each notebook is guaranteed a little, and borrows more while it is free.
# Borrowing needs the plugin's --time-sliced-burst. Without that, a notebook is held to its guarantee.
singleuser:
  image: {name: quay.io/jupyter/pytorch-notebook, tag: cuda12-2025-08-18}
  profileList:
  - display_name: Small GPU
    description: 4Gi guaranteed, and up to 16Gi. After 2 idle hours it may be stopped for someone who waits
    slug: small
    default: true
    kubespawner_override:
      extra_annotations:
        nvidia.com/container.notebook.gpu-memory.request: 4Gi
        nvidia.com/container.notebook.gpu-memory.limit: 16Gi
        fractions.dra.internal/idle-timeout: 2h
  - display_name: Large GPU
    description: 16Gi guaranteed, and up to 40Gi. After 30 idle minutes it may be stopped for someone who waits
    slug: large
    kubespawner_override:
      extra_annotations:
        nvidia.com/container.notebook.gpu-memory.request: 16Gi
        nvidia.com/container.notebook.gpu-memory.limit: 40Gi
        fractions.dra.internal/idle-timeout: 30m
scheduling:
  # The chart's own scheduler is configured apart from the cluster's, and may lack DRA's feature gates.
  userScheduler: {enabled: false}

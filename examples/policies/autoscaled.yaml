# One mode for each node group. Cluster Autoscaler models a new node on an existing one, modes included, so
# a group whose GPUs all run one mode would not grow for a pod of another.
apiVersion: fractions.dra.internal/v1alpha1
kind: SharingPolicy
rules:
- match: {nodeLabels: {pool: notebooks}}
  modes: [time-slicing]
- match: {nodeLabels: {pool: inference}}
  modes: [sm-sharing]
- match: {nodeLabels: {pool: training}}
  modes: [whole]

# For the leader's view of the cluster, from which it tells each pod why it waits, and plans to make room.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-cluster-view
rules:
- apiGroups: [""]
  resources: [nodes, pods]
  verbs: [list, watch]
- apiGroups: [resource.k8s.io]
  resources: [devicetaintrules]
  verbs: [list, watch]
- apiGroups: [policy]
  resources: [poddisruptionbudgets]
  verbs: [list, watch]
# To see from which nodes a waiting pod can reach its volumes.
- apiGroups: [""]
  resources: [persistentvolumeclaims, persistentvolumes]
  verbs: [get]
# A pod has one WaitingForGpu event, which is rewritten when its reason changes or it expires.
- apiGroups: [""]
  resources: [events]
  verbs: [list, watch, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-cluster-view
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-cluster-view}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}

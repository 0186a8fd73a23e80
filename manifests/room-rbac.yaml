# For making room. The chart leaves these out unless preemption is on.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-room-making
rules:
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
# To allocate a hold, and then the claims of the pod that it is for. Kubernetes 1.36 also asks for binding.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status, resourceclaims/binding]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-room-making
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-room-making}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufrac-room-making
  namespace: gpufrac
rules:
# The holds.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufrac-room-making
  namespace: gpufrac
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufrac-room-making}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}

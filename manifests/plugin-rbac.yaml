apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufrac-plugin
  namespace: gpufrac
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-plugin
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceslices]
  verbs: [list, watch, create, update, delete]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get]
# Reporting each share in status.devices. From 1.36 that also takes the rule after this one.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status]
  verbs: [patch]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/driver]
  resourceNames: [fractions.dra.internal]
  verbs: ["associated-node:patch"]
# It watches its own Node: the owner of its slices, and the labels that a policy selects on.
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
- apiGroups: [""]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-plugin
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-plugin}
subjects:
- {kind: ServiceAccount, name: gpufrac-plugin, namespace: gpufrac}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufrac-plugin
  namespace: gpufrac
rules:
# The mode guard's ledger for its node.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufrac-plugin
  namespace: gpufrac
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufrac-plugin}
subjects:
- {kind: ServiceAccount, name: gpufrac-plugin, namespace: gpufrac}

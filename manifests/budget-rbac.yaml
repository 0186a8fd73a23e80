apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-budgets
rules:
# A budget or a guarantee is an annotation on its namespace.
- apiGroups: [""]
  resources: [namespaces]
  verbs: [list, watch]
# To find all of a pod's claims, and the pods that wait for room.
- apiGroups: [""]
  resources: [pods]
  verbs: [get, list]
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get]
# To withdraw a claim that was made from a template for a pod that still waits. Kubernetes makes it again.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [delete]
# An annotation, which has a waiting pod's claims tried again, and the names of those claims.
# This cannot change a pod's spec.
- apiGroups: [""]
  resources: [pods/status]
  verbs: [patch]
# The same two, for the claims that a PodGroup owns.
- apiGroups: [scheduling.k8s.io]
  resources: [podgroups]
  verbs: [get]
- apiGroups: [scheduling.k8s.io]
  resources: [podgroups/status]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-budgets
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-budgets}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}

# For resizing running shares. The chart leaves these out if controller.resize is false.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-resizing
rules:
# A top-up is a claim in the pod's namespace, which books what the pod has above its first size.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [create]
# To allocate it. Kubernetes 1.36 also asks for binding.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims/status, resourceclaims/binding]
  verbs: [patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-resizing
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-resizing}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}

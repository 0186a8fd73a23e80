apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpufrac-controller
  namespace: gpufrac
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-controller
rules:
- apiGroups: [admissionregistration.k8s.io]
  resources: [validatingwebhookconfigurations, mutatingwebhookconfigurations]
  resourceNames: [fractions-gpufrac]
  verbs: [list, watch, update]
- apiGroups: [resource.k8s.io]
  resources: [resourceslices, deviceclasses]
  verbs: [list, watch]
# patch adds the finalizer that KAI's binder leaves out. A claim's spec cannot be changed.
- apiGroups: [resource.k8s.io]
  resources: [resourceclaims]
  verbs: [get, list, watch, patch]
# The classes that follow from a node policy, whose names are not known in advance. Also an annotation on a
# standard class, which has the scheduler retry waiting pods after the guard has refused an allocation.
- apiGroups: [resource.k8s.io]
  resources: [deviceclasses]
  verbs: [create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-controller}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpufrac-controller
  namespace: gpufrac
rules:
# The ledgers: the mode guard's, one a node, and one for each budget.
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [get, list, watch, create, update, delete]
- apiGroups: [""]
  resources: [secrets]
  resourceNames: [gpufrac-controller-tls]
  verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpufrac-controller
  namespace: gpufrac
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufrac-controller}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}

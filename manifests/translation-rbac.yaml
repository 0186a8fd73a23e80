apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-translation
rules:
- apiGroups: [resource.k8s.io]
  resources: [resourceclaimtemplates]
  verbs: [get, list, watch, create, patch, delete]
# Their labels narrow the GPU sizes that a pod could land on.
- apiGroups: [""]
  resources: [nodes]
  verbs: [list, watch]
# Their requests show where CPU and RAM are left for the GPUs. Without this, placement auto packs regardless.
- apiGroups: [""]
  resources: [pods]
  verbs: [watch]
# One with the scope CrossNamespacePodAffinity could refuse a pod for the affinity that packs it.
- apiGroups: [""]
  resources: [resourcequotas]
  verbs: [list, watch]
# The rest is all that can refer to a template. None is collected while one of these cannot be listed.
- apiGroups: [""]
  resources: [pods]
  verbs: [list]
- apiGroups: [apps]
  resources: [statefulsets]
  verbs: [list]
- apiGroups: [batch]
  resources: [jobs]
  verbs: [list]
- apiGroups: [jobset.x-k8s.io]
  resources: [jobsets]
  verbs: [list]
- apiGroups: [kubeflow.org]
  resources: [jaxjobs, mpijobs, paddlejobs, pytorchjobs, tfjobs, xgboostjobs]
  verbs: [list]
- apiGroups: [leaderworkerset.x-k8s.io]
  resources: [leaderworkersets]
  verbs: [list]
- apiGroups: [ray.io]
  resources: [rayclusters, rayjobs, rayservices]
  verbs: [list]
- apiGroups: [workload.codeflare.dev]
  resources: [appwrappers]
  verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-translation
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-translation}
subjects:
- {kind: ServiceAccount, name: gpufrac-controller, namespace: gpufrac}

{{- if .Values.nodes.drainOnDriverUpgrade }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpufrac-drain
  labels:
    {{- include "gpufrac.labels" . | nindent 4 }}
rules:
- apiGroups: [""]
  resources: [nodes]
  verbs: [get]
- apiGroups: [""]
  resources: [pods/eviction]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpufrac-drain
  labels:
    {{- include "gpufrac.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpufrac-drain}
subjects:
- {kind: ServiceAccount, name: gpufrac-plugin, namespace: {{ quote .Release.Namespace }}}
- {kind: ServiceAccount, name: gpufrac-mps, namespace: {{ quote .Release.Namespace }}}
{{- end }}

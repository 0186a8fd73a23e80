{{- if or .Values.priorityQuota (eq .Values.platform "gke") }}
# GKE admits the system priority classes outside kube-system only under a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpufrac.metadata" (list $ "critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
    - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}

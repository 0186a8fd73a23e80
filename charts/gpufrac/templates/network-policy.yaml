{{- with .Values.controller.admitFrom }}
{{- if $.Values.controller.hostNetwork }}
{{- fail "No NetworkPolicy applies to a pod with controller.hostNetwork. Leave controller.admitFrom empty, and guard controller.port with the nodes' firewall or with controller.clientCa." }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gpufrac.metadata" (list $ "controller") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gpufrac.selector" "controller" | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: https}]
    from:
      {{- toYaml . | nindent 4 }}
  - ports: [{port: metrics}]
{{- end }}

{{- if or .Values.openshift (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}
{{- /* On the pod network the controller fits restricted-v2, which every account may use. */}}
{{- $grants := dict "privileged" (list "plugin" "mps") }}
{{- if .Values.controller.hostNetwork }}{{ $_ := set $grants "hostnetwork-v2" (list "controller") }}{{ end }}
{{- range $constraint, $components := $grants }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpufrac.metadata" (list $ (print "scc-" $constraint)) | nindent 2 }}
rules:
- apiGroups: [security.openshift.io]
  resources: [securitycontextconstraints]
  resourceNames: [{{ $constraint }}]
  verbs: [use]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpufrac.metadata" (list $ (print "scc-" $constraint)) | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpufrac-scc-{{ $constraint }}}
subjects:
{{- range $components }}
- {kind: ServiceAccount, name: gpufrac-{{ . }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
{{- end }}
{{- end }}

{{- /* Always there, so that a first policy restarts nothing. */}}
{{- $policy := .Values.policy | default (dict "apiVersion" "fractions.dra.internal/v1alpha1" "kind" "SharingPolicy" "rules" list) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gpufrac.metadata" (list $ "policy") | nindent 2 }}
data:
  policy.yaml: {{ ternary $policy (toYaml $policy) (kindIs "string" $policy) | toJson }}
  {{- with .Values.controller.clientCa }}
  client-ca.crt: {{ toJson . }}
  {{- end }}

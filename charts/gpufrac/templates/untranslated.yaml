{{- define "gpufrac.untranslatedMetadata" -}}
name: gpufrac-untranslated
labels:
  {{- include "gpufrac.labels" . | nindent 2 }}
# With these, Helm adopts the object if it was applied ahead of the install.
annotations:
  meta.helm.sh/release-name: {{ quote .Release.Name }}
  meta.helm.sh/release-namespace: {{ quote .Release.Namespace }}
{{- end -}}
# Translation takes the fraction annotations off a pod, so one that still has them would run with no GPU. That happens
# while the webhook configurations are empty, as they are in an install. The API server checks this without the controller.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "gpufrac.untranslatedMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  # With every default spelt out. Server-side apply compares this as a whole, and two appliers would conflict.
  matchConstraints:
    matchPolicy: Equivalent
    objectSelector: {}
    namespaceSelector: {{ include "gpufrac.translatedNamespaces" . }}
    resourceRules:
    - apiGroups: [""]
      apiVersions: [v1]
      operations: [CREATE]
      resources: [pods]
      scope: "*"
  validations:
  - expression: >-
      !has(object.metadata.annotations) || !object.metadata.annotations.exists(key,
      key in ["gpu-fraction", "gpu-fraction.limit", "gpu-memory", "gpu-memory.limit", "gpu-fraction-num-devices",
      "gpu-fraction-container-name", "fractions.dra.internal/compute-percent"] ||
      key.matches("^(nvidia[.]com|kai[.]scheduler)/container[.](.+?)[.](gpu-.*|gpus[.]devices)$"))
    reason: Forbidden
    message: >-
      gpufrac has not translated this pod's fraction annotations, so it would run with no GPU. If gpufrac is being
      installed, try again in a moment. Otherwise run `gpufrac doctor`.
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "gpufrac.untranslatedMetadata" . | nindent 2 }}
spec:
  policyName: gpufrac-untranslated
  validationActions: [Deny]

{{- if .Values.certManager.enabled }}
{{- if not .Values.certManager.issuerRef }}
# A long-lived CA, so that a renewed certificate is trusted before every replica has read it.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpufrac.metadata" (list $ "self-signed") | nindent 2 }}
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpufrac.metadata" (list $ "ca") | nindent 2 }}
spec:
  isCA: true
  commonName: gpufrac-ca
  secretName: gpufrac-ca
  duration: 87600h
  privateKey: {rotationPolicy: Never}
  issuerRef: {kind: Issuer, name: gpufrac-self-signed}
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  {{- include "gpufrac.metadata" (list $ "ca") | nindent 2 }}
spec:
  ca: {secretName: gpufrac-ca}
---
{{- end }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  {{- include "gpufrac.metadata" (list $ "controller") | nindent 2 }}
spec:
  secretName: gpufrac-controller-certificate
  dnsNames: [gpufrac-controller.{{ .Release.Namespace }}.svc]
  issuerRef:
    {{- .Values.certManager.issuerRef | default (dict "kind" "Issuer" "name" "gpufrac-ca") | toYaml | nindent 4 }}
{{- end }}

{{- $controller := .Values.controller }}
{{- /* `helm upgrade --reuse-values` gives no default for a value that the earlier chart lacked. */}}
{{- $port := $controller.port | default 9443 }}
{{- $statusPort := $controller.statusPort | default 9411 }}
{{- if eq (int $port) (int $statusPort) }}{{ fail "controller.port and controller.statusPort must differ." }}{{ end }}
{{- $args := list "controller"
  (print "--namespace=" .Release.Namespace)
  (print "--log-level=" .Values.logLevel)
  (print "--port=" $port)
  (print "--status-port=" $statusPort)
  "--policy=/etc/gpufrac/policy.yaml"
  (print "--translate-namespaces=" $controller.translateNamespaces)
  (print "--placement=" $controller.placement)
  (print "--template-grace-seconds=" (toJson $controller.templateGraceSeconds))
}}
{{- range $switch := list "translateHami" "translateWholeGpus" "translateMig" "plainClaims" "steerOtherPods" "defragment" "preemptKueue" }}
{{- if get $controller $switch }}{{ $args = append $args (print "--" (kebabcase $switch)) }}{{ end }}
{{- end }}
{{- /* Left out by default, since an older image would refuse it. */}}
{{- with without (list (include "gpufrac.preemption" .)) "on" }}{{ $args = append $args (print "--preemption=" (first .)) }}{{ end }}
{{- range $controller.preemptSchedulers }}{{ $args = append $args (print "--preempt-scheduler=" .) }}{{ end }}
{{- range $role, $name := $controller.hamiResources }}{{ $args = append $args (print "--hami-resource=" $role "=" $name) }}{{ end }}
{{- range $controller.gpuMemory }}{{ $args = append $args (print "--gpu-memory=" .) }}{{ end }}
{{- range $controller.tolerate | default (list "") }}{{ $args = append $args (print "--tolerate=" .) }}{{ end }}
{{- if ne (empty $controller.clientCa) (empty $controller.clientNames) }}
{{- fail "Set both controller.clientCa and controller.clientNames, or neither: a cluster's CA signs for its users too." }}
{{- end }}
{{- if $controller.clientCa }}{{ $args = append $args "--client-ca-file=/etc/gpufrac/client-ca.crt" }}{{ end }}
{{- range $controller.clientNames }}{{ $args = append $args (print "--client-name=" .) }}{{ end }}
{{- if .Values.certManager.enabled }}
{{- $args = concat $args (list "--tls-cert-file=/etc/tls/tls.crt" "--tls-key-file=/etc/tls/tls.key") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gpufrac.metadata" (list $ "controller") | nindent 2 }}
spec:
  replicas: {{ $controller.replicas }}
  selector:
    matchLabels:
      {{- include "gpufrac.selector" "controller" | nindent 6 }}
  strategy:
    {{- if $controller.hostNetwork }}
    # A new pod cannot start beside an old one, which holds the node's ports.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 100%, maxUnavailable: 0}
    {{- end }}
  template:
    metadata:
      {{- include "gpufrac.podMetadata" (list $ "controller") | nindent 6 }}
    spec:
      {{- include "gpufrac.pod" (list $ "controller") | nindent 6 }}
      priorityClassName: {{ quote $controller.priorityClassName }}
      {{- if $controller.hostNetwork }}
      hostNetwork: true
      {{- end }}
      dnsPolicy: {{ $controller.dnsPolicy | default (ternary "ClusterFirst" "ClusterFirstWithHostNet" (not $controller.hostNetwork)) }}
      {{- range $key := list "nodeSelector" "affinity" "tolerations" }}
      {{- with get $controller $key }}
      {{ $key }}:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- end }}
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        matchLabelKeys: [pod-template-hash]
        labelSelector:
          matchLabels:
            {{- include "gpufrac.selector" "controller" | nindent 12 }}
      containers:
      - {{ include "gpufrac.container" (list $ "controller") | indent 8 | trim }}
        {{- include "gpufrac.args" (concat $args $controller.extraArgs) | nindent 8 }}
        # No runAsUser: OpenShift admits only the one that it picks, and the image's own is not root.
        securityContext:
          runAsNonRoot: true
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities: {drop: [ALL]}
          seccompProfile: {type: RuntimeDefault}
        ports:
        - {name: https, containerPort: {{ $port }}}
        - {name: metrics, containerPort: {{ $statusPort }}}
        {{- include "gpufrac.probes" . | nindent 8 }}
        volumeMounts:
        - {name: policy, mountPath: /etc/gpufrac, readOnly: true}
        {{- if .Values.certManager.enabled }}
        - {name: tls, mountPath: /etc/tls, readOnly: true}
        {{- end }}
      volumes:
      - name: policy
        configMap: {name: gpufrac-policy}
      {{- if .Values.certManager.enabled }}
      - name: tls
        secret: {secretName: gpufrac-controller-certificate}
      {{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gpufrac.metadata" (list $ "controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gpufrac.selector" "controller" | nindent 6 }}

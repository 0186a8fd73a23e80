{{/* Object names are fixed, as the driver's name is: a cluster has one gpufrac. */}}

{{- define "gpufrac.labels" -}}
app.kubernetes.io/name: gpufrac
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end }}

{{/* Takes the component's name. */}}
{{- define "gpufrac.selector" -}}
app.kubernetes.io/name: gpufrac
app.kubernetes.io/component: {{ . }}
{{- end }}

{{/* Takes (list $ COMPONENT), like the next three. */}}
{{- define "gpufrac.metadata" -}}
{{- $ := first . -}}
name: gpufrac-{{ last . }}
namespace: {{ $.Release.Namespace | quote }}
labels:
  {{- include "gpufrac.labels" $ | nindent 2 }}
  app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gpufrac.podMetadata" -}}
{{- $ := first . -}}
labels:
  {{- include "gpufrac.selector" (last .) | nindent 2 }}
{{- with (get $.Values (last .)).podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "gpufrac.pod" -}}
{{- $ := first . -}}
serviceAccountName: gpufrac-{{ last . }}
enableServiceLinks: false
{{- with $.Values.image.pullSecrets }}
imagePullSecrets:
{{- range . }}
- name: {{ quote . }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gpufrac.container" -}}
{{- $ := first . -}}
{{- $own := get $.Values (last .) -}}
{{- $repository := required "Set image.repository to where you pushed the result of `make image`." $.Values.image.repository -}}
name: {{ last . }}
image: {{ printf "%s:%s" $repository ($own.imageTag | default $.Values.image.tag | default $.Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ $.Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources:
  {{- toYaml $own.resources | nindent 2 }}
env:
- name: NODE_NAME
  valueFrom:
    fieldRef: {fieldPath: spec.nodeName}
{{- if eq (last .) "controller" }}
# The leader's pod owns its holds, so that none is left after an uninstall or a rollback.
- name: POD_NAME
  valueFrom:
    fieldRef: {fieldPath: metadata.name}
- name: POD_UID
  valueFrom:
    fieldRef: {fieldPath: metadata.uid}
{{- end }}
{{- if or (eq (last .) "plugin") (and (eq (last .) "mps") (not (include "gpufrac.keepsEarlierMps" $))) }}
# Not --dev-root, which an older image would refuse.
- {name: GPUFRAC_DEV_ROOT, value: /host}
{{- end }}
{{- if and $.Values.tracing.endpoint (ne (last .) "mps") }}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ quote $.Values.tracing.endpoint }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ quote $.Values.tracing.protocol }}}
{{- end }}
{{- with $own.extraEnv }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/*
Not empty if mps.imageTag pins a DaemonSet that an earlier chart made without GPUFRAC_DEV_ROOT and the host's cgroups.
Its image has no use for them, and adding them would have Helm 4 wait for pods that are never replaced.
*/}}
{{- define "gpufrac.keepsEarlierMps" -}}
{{- with .Values.mps.imageTag }}
{{- $tag := . }}
{{- with lookup "apps/v1" "DaemonSet" $.Release.Namespace "gpufrac-mps" }}
{{- $pod := .spec.template.spec }}
{{- $keeps := hasSuffix (print ":" $tag) (first $pod.containers).image }}
{{- range $pod.volumes }}{{ if eq .name "cgroups" }}{{ $keeps = false }}{{ end }}{{ end }}
{{- if $keeps }}true{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{/* `nodes`, with the platform's settings where it is empty. */}}
{{- define "gpufrac.nodes" -}}
{{- $nodes := deepCopy .Values.nodes }}
{{- range $key, $value := .Files.Get (printf "platforms/%s.yaml" .Values.platform) | fromYaml }}
{{- $_ := set $nodes $key (get $nodes $key | default $value) }}
{{- end }}
{{- toYaml $nodes }}
{{- end }}

{{/* What the pods of both DaemonSets have in common. */}}
{{- define "gpufrac.nodePod" -}}
{{- $nodes := include "gpufrac.nodes" . | fromYaml -}}
# Containers and MPS clients are known by their process IDs.
hostPID: true
priorityClassName: {{ quote $nodes.priorityClassName }}
# The GPU Operator waits five minutes for these pods to go.
terminationGracePeriodSeconds: {{ ternary 280 30 $nodes.drainOnDriverUpgrade }}
nodeSelector:
  {{- toYaml $nodes.selector | nindent 2 }}
{{- with $nodes.affinity }}
affinity:
  {{- toYaml . | nindent 2 }}
{{- end }}
tolerations:
{{- toYaml $nodes.tolerations | nindent 2 }}
{{- end }}

{{- define "gpufrac.nodeContainer" -}}
securityContext:
  privileged: true
  runAsUser: 0
  runAsGroup: 0
  readOnlyRootFilesystem: true
{{- if .Values.nodes.drainOnDriverUpgrade }}
lifecycle:
  preStop:
    exec:
      command: [python3, -m, kubelet_plugin.draining]
{{- end }}
{{- end }}

{{- define "gpufrac.nodeMounts" -}}
# The whole root, because a mount of the driver's own directory would not follow the GPU Operator replacing it.
- {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
- {name: state, mountPath: /run/gpufrac}
- {name: tmp, mountPath: /tmp}
{{- end }}

{{- define "gpufrac.nodeVolumes" -}}
- name: host
  hostPath: {path: /, type: Directory}
- name: state
  hostPath: {path: /run/gpufrac, type: DirectoryOrCreate}
- name: tmp
  emptyDir: {}
{{- end }}

{{/* The controller's --translate-namespaces as a LabelSelector, read as controller/translation/label_selectors.py does. */}}
{{- define "gpufrac.translatedNamespaces" -}}
{{- $text := .Values.controller.translateNamespaces | default "" }}
{{- $flag := "--translate-namespaces" }}
{{- $previous := "" }}
{{- range .Values.controller.extraArgs }}
{{- if or (eq $previous $flag) (hasPrefix (print $flag "=") .) }}{{ $text = trimPrefix (print $flag "=") . }}{{ end }}
{{- $previous = . }}
{{- end }}
{{- $expressions := list }}
{{- range regexFindAll `(\([^)]*\)|[^,])+` (trim $text) -1 }}
{{- $part := trim . }}
{{- $key := regexFind `[A-Za-z0-9][\w./-]*` $part }}
{{- $test := trimPrefix $key $part }}
{{- $expression := dict "key" $key }}
{{- if and $key (regexMatch `^(!\s*)?$` (trimSuffix $key $part)) }}
{{- $_ := set $expression "operator" (ternary "DoesNotExist" "Exists" (hasPrefix "!" $part)) }}
{{- else if and $key (regexMatch `^(\s*[=!]?=\s*[\w.-]*|\s+(not)?in\s*\([\w.,\s-]+\))$` $test) }}
{{- $_ := set $expression "operator" (ternary "NotIn" "In" (regexMatch `^\s*(!|not)` $test)) }}
{{- $_ := set $expression "values" (regexReplaceAll `^.*\(|[\s=!)]` $test "" | splitList ",") }}
{{- else }}
{{- fail (printf "controller.translateNamespaces: %q is not a label selector. Write it like team=vision or \"team in (a,b)\"." $part) }}
{{- end }}
{{- $expressions = append $expressions $expression }}
{{- end }}
{{- ternary dict (dict "matchExpressions" $expressions) (empty $expressions) | toJson }}
{{- end }}

{{/* Takes a path on the host, and gives it as the DaemonSets see it. */}}
{{- define "gpufrac.underHost" -}}
{{ printf "/host/%s" . | clean }}
{{- end }}

{{/* Takes a list of arguments. Kubernetes would expand $(NAME) in them. */}}
{{- define "gpufrac.args" -}}
args:
{{- range . }}
- {{ replace "$" "$$" . | quote }}
{{- end }}
{{- end }}

{{- define "gpufrac.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 1
  timeoutSeconds: 15
  failureThreshold: 180
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 15
{{- end }}

{{/*
controller.preemption as a word. YAML reads a bare on or off as a boolean, and an earlier release's values lack it.
*/}}
{{- define "gpufrac.preemption" -}}
{{- get (dict "false" "off" "off" "off" "dry-run" "dry-run") (toString .Values.controller.preemption) | default "on" -}}
{{- end }}

{{- /* The accounts, RBAC, Service, webhook configurations and classes, from the files that the sandbox applies too. */}}
{{- $namespace := .Release.Namespace }}
{{- $files := .Files.Glob "{manifests,deviceclasses}/*.yaml" }}
{{- if not (.Files.Glob "manifests/*.yaml") }}
{{- fail "The chart's manifests folder is empty. It is a symbolic link: check out with core.symlinks=true, or use a packaged chart." }}
{{- end }}
{{- $unneeded := ternary list (list "gpufrac-room-making") (eq (include "gpufrac.preemption" .) "on") }}
{{- /* --reuse-values leaves the value out, and its default is true. */}}
{{- if eq (toString .Values.controller.resize) "false" }}{{ $unneeded = append $unneeded "gpufrac-resizing" }}{{ end }}
{{- range $path, $_ := $files }}
{{- range regexSplit "(?m)^---\\s*$" ($.Files.Get $path) -1 }}
{{- $object := fromYaml . }}
{{- with $object.Error }}{{ fail (printf "%s: %s" $path .) }}{{ end }}
{{- if and $object (ne $object.kind "Namespace") (not (has $object.metadata.name $unneeded)) }}
{{- $metadata := $object.metadata }}
{{- $_ := set $metadata "labels" (merge (include "gpufrac.labels" $ | fromYaml) ($metadata.labels | default dict)) }}
{{- range append ($object.subjects | default list) $metadata }}
{{- if .namespace }}{{ $_ := set . "namespace" $namespace }}{{ end }}
{{- end }}
{{- if eq $object.kind "Service" }}
{{- $_ := set $object.spec "selector" (include "gpufrac.selector" "controller" | fromYaml) }}
{{- /* By name, so that old and new pods both answer while controller.port changes. */}}
{{- $_ := set (first $object.spec.ports) "targetPort" "https" }}
{{- end }}
{{- if and $.Values.certManager.enabled (hasSuffix "WebhookConfiguration" $object.kind) }}
{{- $_ := set $metadata "annotations" (dict "cert-manager.io/inject-ca-from" (printf "%s/gpufrac-controller" $namespace)) }}
{{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}

{{/* Object names are fixed: the programs know them, and a cluster has one installation. */}}

{{- define "devledger.labels" -}}
app.kubernetes.io/name: devledger
{{- end }}

{{/* Takes the component's name. */}}
{{- define "devledger.selector" -}}
app.kubernetes.io/name: devledger
app.kubernetes.io/component: {{ . }}
{{- end }}

{{- define "devledger.image" -}}
{{- with .Values.image -}}
{{ .repository }}{{ if .digest }}@{{ .digest }}{{ else }}:{{ .tag | default $.Chart.AppVersion }}{{ end }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "devledger.podMetadata" -}}
{{- $values := get (first .).Values (last .) -}}
labels:
  {{- merge (include "devledger.selector" (last .) | fromYaml) $values.podLabels | toYaml | nindent 2 }}
{{- with $values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "devledger.podSettings" -}}
{{- $values := get (first .).Values (last .) -}}
serviceAccountName: devledger-{{ last . }}
# The webhook's Service would add DEVLEDGER_WEBHOOK_* variables, and DEVLEDGER_* variables are settings.
enableServiceLinks: false
{{- range $field := list "priorityClassName" "nodeSelector" "tolerations" "affinity" }}
{{- with get $values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "devledger.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 2
  timeoutSeconds: 5
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: metrics}
  periodSeconds: 20
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: metrics}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}

{{/* CEL: the caller is this component. Takes (list $ COMPONENT). */}}
{{- define "devledger.callerIs" -}}
request.userInfo.username == 'system:serviceaccount:{{ (first .).Release.Namespace }}:devledger-{{ last . }}'
{{- end }}

{{/* CEL: the request changes none of these fields. Takes their dotted paths. */}}
{{- define "devledger.unchanged" -}}
{{- range $index, $path := . }}
{{- $field := replace "." ".?" $path }}
{{- if $index }} &&{{ "\n" }}{{ end -}}
object.?{{ $field }} == oldObject.?{{ $field }}
{{- end }}
{{- end }}

{{/* CEL: the object has the operator's label, before and after. */}}
{{- define "devledger.isManaged" -}}
[dyn(object), dyn(oldObject)].all(o, o == null || o.metadata.?labels[?'app.kubernetes.io/managed-by'].orValue('') == 'devledger-operator')
{{- end }}

{{/* CEL: its first selector is that of one of devledger's resources. Takes a class's spec or a claim's request. */}}
{{- define "devledger.selectsOurs" -}}
{{ . }}.?selectors[?0].?cel.?expression.orValue('').matches(r'^device\.driver == "devledger\.io" && device\.attributes\["devledger\.io"\]\.resource == "[-\w./]+"$')
{{- end }}

{{/* Puts a policy in force. Takes its name. */}}
{{- define "devledger.enforce" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ . }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  policyName: {{ . }}
  validationActions: [Deny]
{{- end }}

{{/* Gives a component the Role or ClusterRole NAME. Takes (list $ KIND NAME COMPONENT). */}}
{{- define "devledger.grant" -}}
{{- $namespace := quote (first .).Release.Namespace }}
{{- $kind := index . 1 -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ index . 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $namespace }}
  {{- end }}
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 2 }}}
subjects:
  - {kind: ServiceAccount, name: devledger-{{ last . }}, namespace: {{ $namespace }}}
{{- end }}

{{/* CEL: the annotation key `k` is one of HAMi's pins, or devledger's. Any of those may be a misspelt pin. */}}
{{- define "devledger.isPinKey" -}}
k.matches('^(?i:devledger[.]io)/|/(no-?)?use-(.*uuid|gputype)$|^nvidia[.]com/numa-bind$')
{{- end }}

{{/* CEL: the labels and annotations that give a pod's ordinal. */}}
{{- define "devledger.ordinalKeys" -}}
['apps.kubernetes.io/pod-index', 'batch.kubernetes.io/job-completion-index']
{{- end }}

{{/* CEL: the keys of a pod's pin, blank ones included. Takes "object" or "oldObject". */}}
{{- define "devledger.pinKeys" -}}
{{ . }}.metadata.?annotations.orValue({}).filter(k,
  {{ include "devledger.isPinKey" . }} ||
  k == 'hami.io/gpu-scheduler-policy' && {{ . }}.metadata.annotations[k].lowerAscii().contains('mutex'))
{{- end }}

{{/* CEL: whether a Binding of a pod to a node has a label or an annotation that is part of a pin.
An Indexed Job's own annotation is left out, since Volcano copies it for every such pod and the pod's label overrides it. */}}
{{- define "devledger.bindingHasPin" -}}
object.metadata.?labels.orValue({}).exists(k,
  k == 'devledger.io/pinned' || k in {{ include "devledger.ordinalKeys" . }}) ||
object.metadata.?annotations.orValue({}).exists(k,
  {{ include "devledger.isPinKey" . }} || k in ['hami.io/gpu-scheduler-policy', 'apps.kubernetes.io/pod-index'])
{{- end }}

{{/* The claim of the archive's SQLite database. */}}
{{- define "devledger.archiveClaim" -}}
{{ .Values.archive.volume.existingClaim | default "devledger-archive" }}
{{- end }}

{{/* Annotations with which Helm, Argo CD and Flux leave an object in place when they uninstall or prune. */}}
{{- define "devledger.keep" -}}
helm.sh/resource-policy: keep
argocd.argoproj.io/sync-options: Prune=false,Delete=false
kustomize.toolkit.fluxcd.io/prune: disabled
{{- end }}

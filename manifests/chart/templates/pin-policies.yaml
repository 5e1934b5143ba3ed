{{- if .Values.pins.enabled }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-pins
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # A write to a pod's status can change its labels and annotations too.
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [pods, pods/status]}
  variables:
    - name: keys
      expression: |-
        {{- include "devledger.pinKeys" "object" | nindent 8 }} +
        {{- include "devledger.pinKeys" "oldObject" | nindent 8 }}
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: variables.keys.all(k, object.metadata.?annotations[?k] == oldObject.metadata.?annotations[?k])
      reason: Forbidden
      message: a pin cannot be added, changed or removed once the pod exists; create a new pod
    - expression: |-
        !('devledger.io/use-by-ordinal' in variables.keys) ||
        {{ include "devledger.ordinalKeys" . }}.all(k,
          object.metadata.?labels[?k] == oldObject.metadata.?labels[?k] &&
          object.metadata.?annotations[?k] == oldObject.metadata.?annotations[?k])
      reason: Forbidden
      message: the ordinal of a pod with devledger.io/use-by-ordinal cannot be changed
    - expression: |-
        variables.operator ||
        object.metadata.?labels[?'devledger.io/pinned'] == oldObject.metadata.?labels[?'devledger.io/pinned']
      reason: Forbidden
      message: only devledger sets the label devledger.io/pinned
    - expression: |-
        variables.operator ||
        object.spec.?schedulingGates.orValue([]).exists(g, g.name == 'devledger.io/pin') ==
        oldObject.spec.?schedulingGates.orValue([]).exists(g, g.name == 'devledger.io/pin')
      reason: Forbidden
      message: only devledger lifts the gate devledger.io/pin; the pod's DeviceBinding says why it waits
---
{{ include "devledger.enforce" "devledger-pins" }}
---
# When a scheduler binds a pod to a node, the API server copies the Binding's annotations and labels to the pod.
# The webhook node-bindings.devledger.io has already removed those that would change nothing.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-pins-scheduling
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods/binding, bindings]}
  validations:
    - expression: |-
        !(
          {{- include "devledger.bindingHasPin" . | nindent 10 }}
        )
      reason: Forbidden
      message: a pin cannot be added, changed or removed by binding the pod to a node
---
{{ include "devledger.enforce" "devledger-pins-scheduling" }}
---
# Unchecked, the right to make claims reaches any driver's devices, and that to delete them any workload's.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-claims
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], operations: [CREATE, DELETE], resources: [resourceclaims]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: {{ include "devledger.isManaged" . | quote }}
      reason: Forbidden
      message: the operator may touch only claims that have its label
    - expression: request.operation == 'CREATE' || !dyn(oldObject).?status.?allocation.hasValue()
      reason: Forbidden
      message: the operator may delete no claim that has its devices
    - expression: |-
        request.operation == 'DELETE' ||
        object.metadata.?ownerReferences.orValue([]).map(o, o.kind) == ['Pod'] &&
        !has(dyn(object).spec.devices.config) &&
        dyn(object).spec.devices.requests.all(r,
          has(r.exactly) && !has(r.exactly.adminAccess) && {{ include "devledger.selectsOurs" "r.exactly" }})
      reason: Forbidden
      message: the operator may claim only devices of devledger.io, for one pod and without admin access
---
{{ include "devledger.enforce" "devledger-operator-claims" }}
---
# Unchecked, these rights would let the operator rewrite any request, or mint a token for the agent.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-webhook
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [secrets]}
      - apiGroups: [admissionregistration.k8s.io]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [mutatingwebhookconfigurations]
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: |-
        request.resource.resource != 'secrets' ||
        object.metadata.name == 'devledger-webhook-tls' && dyn(object).type in ['kubernetes.io/tls', 'Opaque']
      reason: Forbidden
      message: the operator may create only the Secret that holds its certificate
    {{- $fields := list "name" "clientConfig.?service" "clientConfig.?url" "rules" "matchConditions" "matchPolicy" "namespaceSelector" "objectSelector" "failurePolicy" "reinvocationPolicy" }}
    - expression: |-
        request.resource.resource == 'secrets' ||
        {{- range $index, $field := $fields }}{{ if $index }} &&{{ end }}
        dyn(object).webhooks.map(w, w.?{{ $field }}) == dyn(oldObject).webhooks.map(w, w.?{{ $field }})
        {{- end }}
      reason: Forbidden
      message: in its webhook's configuration the operator may change only caBundle
---
{{ include "devledger.enforce" "devledger-operator-webhook" }}
{{- end }}

# Unchecked, the right to delete cordons is the right to put any bad device back into service.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-liftings
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [devledger.io], apiVersions: ["*"], operations: [DELETE], resources: [devicecordons]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: |-
        has(dyn(oldObject).spec.test)
      reason: Forbidden
      message: the operator may delete only a cordon that asks for a test
---
{{ include "devledger.enforce" "devledger-operator-liftings" }}
---
# Unchecked, the right to patch Jobs is the right to resume a suspended one, or to run more of its pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-test-jobs
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [batch], apiVersions: ["*"], operations: [UPDATE], resources: [jobs]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: |-
        oldObject.metadata.?annotations[?'devledger.io/tests-cordon'].hasValue() &&
        {{- include "devledger.unchanged" (list "metadata.labels" "metadata.annotations" "metadata.finalizers" "metadata.ownerReferences") | nindent 8 }} &&
        [dyn(object).spec, dyn(oldObject).spec].all(spec, spec.all(field,
          field == 'activeDeadlineSeconds' || dyn(object).spec[?field] == dyn(oldObject).spec[?field]))
      reason: Forbidden
      message: the operator may change only the activeDeadlineSeconds of a test's Job
---
{{ include "devledger.enforce" "devledger-operator-test-jobs" }}
---
# Unchecked, the right to make claim templates is the right to take the devices that other pods hold.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: devledger-operator-test-claims
  labels:
    {{- include "devledger.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: ["*"], operations: [CREATE], resources: [resourceclaimtemplates]}
  matchConditions:
    - name: operator
      expression: {{ include "devledger.callerIs" (list . "operator") | quote }}
  validations:
    - expression: |-
        object.metadata.?ownerReferences.orValue([]).map(o, o.kind) == ['DeviceCordon'] &&
        size(dyn(object).spec.spec.devices.requests) == 1 &&
        dyn(object).spec.spec.devices.requests.all(r,
          has(r.exactly) && !has(r.exactly.adminAccess) && r.exactly.?count.orValue(0) == 1)
      reason: Forbidden
      message: the operator may claim only one device, for a cordon's test and without admin access
---
{{ include "devledger.enforce" "devledger-operator-test-claims" }}

# Starts rayjob.yaml every month and waits for it, so that two never overlap. Give that job `period: {last: 12}`.
#   kubectl create configmap prestomap-rayjob --from-file=rayjob.yaml
#   kubectl apply -f cronjob.yaml
apiVersion: batch/v1
kind: CronJob
metadata:
  name: prestomap
spec:
  schedule: "0 3 10 * *"  # Providers take some days to publish a month's last scenes.
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 604800
  jobTemplate:
    spec:
      backoffLimit: 1
      template:
        spec:
          serviceAccountName: prestomap-schedule
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          initContainers:
            - name: start
              image: &kubectl example.org/kubectl:1.33
              command: [kubectl, replace, --force, --filename=/manifest/rayjob.yaml]
              volumeMounts:
                - {name: manifest, mountPath: /manifest, readOnly: true}
            - name: wait
              image: *kubectl
              command: [kubectl, wait, rayjob/prestomap, "--for=jsonpath={.status.endTime}", --timeout=600h]
          containers:
            - name: check
              image: *kubectl
              command: [kubectl, wait, rayjob/prestomap, "--for=jsonpath={.status.jobStatus}=SUCCEEDED", --timeout=0s]
          volumes:
            - name: manifest
              configMap: {name: prestomap-rayjob}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: prestomap-schedule
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: prestomap-schedule
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [create, delete, get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: prestomap-schedule
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: prestomap-schedule}
subjects:
  - {kind: ServiceAccount, name: prestomap-schedule}

# One job on a cluster that grows from nothing and is deleted at the end. Needs KubeRay 1.6 or later.
# It is for AKS with workload identity in West Europe, where the default provider keeps its scenes.
#   kubectl apply -f accounts.yaml
#   kubectl create configmap prestomap-job --from-file=job.yaml --from-file=region.gpkg --from-file=fields.gpkg
#   kubectl apply -f rayjob.yaml
# A ConfigMap holds 1 MB. For larger label files, mount another volume at /job.
# On another cloud, annotate the accounts as it asks, and set NO_GCE_CHECK=false for gs://. Keys can go in a secret:
#   kubectl create secret generic prestomap-storage --from-env-file=STORAGE_KEYS
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: prestomap
spec:
  entrypoint: prestomap run /job/job.yaml
  backoffLimit: 3  # Each new attempt carries on where the last one stopped.
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:  # The driver runs here, so it keeps off spot nodes and asks not to be moved.
        metadata:
          labels: &identity {azure.workload.identity/use: "true"}
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          serviceAccountName: prestomap-head
          securityContext: &unprivileged {runAsNonRoot: true, runAsUser: 1000}
          affinity:
            nodeAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                nodeSelectorTerms:
                  - matchExpressions:
                      - {key: kubernetes.azure.com/scalesetpriority, operator: NotIn, values: [spot]}
                      - {key: cloud.google.com/gke-spot, operator: NotIn, values: ["true"]}
                      - {key: karpenter.sh/capacity-type, operator: NotIn, values: [spot]}
                      - {key: eks.amazonaws.com/capacityType, operator: NotIn, values: [SPOT]}
          containers:
            - name: ray
              image: &image example.org/prestomap:0.1.0
              env: &login
                - {name: AZURE_STORAGE_ACCOUNT_NAME, value: exampleaccount}
                - {name: AZURE_TOKEN_CREDENTIALS, value: prod}  # Allows workload identity.
              envFrom: &keys
                - secretRef: {name: prestomap-storage, optional: true}
              resources:
                requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 20Gi}
                limits: {memory: 16Gi}
              volumeMounts:
                - {name: job, mountPath: /job, readOnly: true}
          volumes:
            - name: job
              configMap: {name: prestomap-job}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 100
        rayStartParams: {}
        template:
          metadata: {labels: *identity}
          spec:
            serviceAccountName: prestomap-worker
            securityContext: *unprivileged
            affinity: &rather_spot
              nodeAffinity:
                preferredDuringSchedulingIgnoredDuringExecution:
                  - weight: 100
                    preference:
                      matchExpressions:
                        - {key: kubernetes.azure.com/scalesetpriority, operator: In, values: [spot]}
            tolerations:
              - &spot {key: kubernetes.azure.com/scalesetpriority, operator: Exists}
            containers:
              - name: ray
                image: *image
                env: *login
                envFrom: *keys
                resources:
                  requests: {ephemeral-storage: 80Gi}
                  limits: {cpu: "15", memory: 56Gi}
      - groupName: gpu  # It starts only for a job with `compute: {gpu: true}`.
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          metadata: {labels: *identity}
          spec:
            serviceAccountName: prestomap-worker
            securityContext: *unprivileged
            affinity: *rather_spot
            tolerations:
              - *spot
              - {key: nvidia.com/gpu, operator: Exists}
              - {key: sku, operator: Equal, value: gpu}
            containers:
              - name: ray
                image: *image
                env: *login
                envFrom: *keys
                resources:
                  requests: {ephemeral-storage: 80Gi}
                  limits: {cpu: "7", memory: 28Gi, nvidia.com/gpu: "1"}

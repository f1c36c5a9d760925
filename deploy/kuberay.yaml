# Millpond on Kubernetes: a CPU head that runs the service, and GPU groups that scale from zero.
# docs/kubernetes.md has the steps. Set the image, the storage class, the groups and their prices.
# The service reads its offerings from this same file.
apiVersion: v1
kind: Namespace
metadata:
  name: millpond
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: millpond-home, namespace: millpond}
spec:  # the database. SQLite needs a block device, and not a network filesystem
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 50Gi}}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: millpond-storage, namespace: millpond}
spec:  # uploads and run folders, which every pod reads and writes
  accessModes: [ReadWriteMany]
  storageClassName: my-shared-storage-class
  resources: {requests: {storage: 1Ti}}
---
apiVersion: v1
kind: Service
metadata: {name: millpond, namespace: millpond}
spec:
  selector: {ray.io/cluster: millpond, ray.io/node-type: head}
  ports: [{name: http, port: 8000, targetPort: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: millpond, namespace: millpond}
spec:  # other pods reach the service's port, and none of Ray's
  podSelector: {matchLabels: {ray.io/cluster: millpond}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {ray.io/cluster: millpond}}}]
    - ports: [{port: 8000}]
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: millpond, namespace: millpond}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}  # KubeRay makes the token, and keeps it in the Secret `millpond`
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2  # v1 ignores labels when it chooses a group
    idleTimeoutSeconds: 180  # paid by the operator; it is also how long `--reuse` finds a pod
    env:  # or a pod that found no node would wait an hour after its job had moved on
      - {name: RAY_AUTOSCALER_PENDING_NODE_IDLE_TIMEOUT_S, value: "60"}
    securityContext: &container_security
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}

  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # so that nothing trains here
      num-gpus: "0"
      object-store-memory: "200000000"  # only small messages go through it
      dashboard-host: 127.0.0.1  # KubeRay's default is every interface
    template:
      metadata:
        annotations:
          ray.io/overwrite-container-cmd: "true"
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
          karpenter.sh/do-not-disrupt: "true"
      spec:
        enableServiceLinks: false  # they would be variables named MILLPOND_*
        terminationGracePeriodSeconds: 60
        securityContext: &pod_security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch  # or each start would open the files to the group
          seccompProfile: {type: RuntimeDefault}
        volumes:
          - {name: home, persistentVolumeClaim: {claimName: millpond-home}}
          - &storage {name: storage, persistentVolumeClaim: {claimName: millpond-storage}}
          - {name: cluster, configMap: {name: millpond-cluster}}
        containers:
          - name: ray-head
            image: &image my-registry/millpond:my-tag
            command: [millpond-kuberay-head, --host, 0.0.0.0]
            env:
              - {name: MILLPOND_HOME, value: /var/lib/millpond/home}
              - {name: MILLPOND_STORAGE, value: /mnt/millpond/storage}
              - {name: MILLPOND_CLUSTER, value: /etc/millpond/kuberay.yaml}
            envFrom:  # for HF_TOKEN, MILLPOND_DATABASE_URL or any other setting
              - secretRef: {name: millpond-settings, optional: true}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: serve, containerPort: 8000}
            readinessProbe:  # KubeRay adds a liveness probe, of Ray
              httpGet: {path: /healthz, port: 8000}
              timeoutSeconds: 5
            securityContext: *container_security
            volumeMounts:
              - {name: home, mountPath: /var/lib/millpond}
              - &storage_mount {name: storage, mountPath: /mnt/millpond}
              - {name: cluster, mountPath: /etc/millpond, readOnly: true}
            resources:
              requests: {cpu: 4, memory: 24Gi}
              limits: {memory: 24Gi}

  workerGroupSpecs:  # the autoscaler sets each group's `replicas`
    - groupName: l4-1
      minReplicas: 0
      maxReplicas: 4
      labels:  # KubeRay gives these to the Ray node, and Ray's autoscaler reads them here
        millpond.io/offering: l4-1
        millpond.io/gpu: L4
        millpond.io/hourly-usd: "0.85"  # the operator's to set
      rayStartParams: &small_object_store {object-store-memory: "200000000"}
      template:
        metadata: &not_evicted
          annotations:
            cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
            karpenter.sh/do-not-disrupt: "true"
        spec:
          <<: &gpu_pod
            automountServiceAccountToken: false
            enableServiceLinks: false
            securityContext: *pod_security
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            volumes: [*storage]  # KubeRay adds /dev/shm, which two workers talk through
          nodeSelector: {millpond.io/gpu: L4}  # put this label on the node pool, or use its own
          containers:
            - <<: &gpu_container
                name: ray-worker
                image: *image
                securityContext: *container_security
                volumeMounts: [*storage_mount]
              resources:
                limits: {nvidia.com/gpu: 1, cpu: 6, memory: 24Gi}

    - groupName: l4-2
      minReplicas: 0
      maxReplicas: 2
      labels:
        millpond.io/offering: l4-2
        millpond.io/gpu: L4
        millpond.io/hourly-usd: "2.00"  # the operator's to set
      rayStartParams: *small_object_store
      template:
        metadata: *not_evicted
        spec:
          <<: *gpu_pod
          nodeSelector: {millpond.io/gpu: L4}
          containers:
            - <<: *gpu_container
              resources:
                limits: {nvidia.com/gpu: 2, cpu: 20, memory: 80Gi}

    - groupName: a100-1
      minReplicas: 0
      maxReplicas: 2
      labels:
        millpond.io/offering: a100-1
        millpond.io/gpu: A100-80G
        millpond.io/hourly-usd: "5.07"  # the operator's to set
      rayStartParams: *small_object_store
      template:
        metadata: *not_evicted
        spec:
          <<: *gpu_pod
          nodeSelector: {millpond.io/gpu: A100-80G}
          containers:
            - <<: *gpu_container
              resources:
                limits: {nvidia.com/gpu: 1, cpu: 10, memory: 140Gi}

    - groupName: h100-1
      minReplicas: 0
      maxReplicas: 2
      labels:
        millpond.io/offering: h100-1
        millpond.io/gpu: H100
        millpond.io/hourly-usd: "6.88"  # the operator's to set
      rayStartParams: *small_object_store
      template:
        metadata: *not_evicted
        spec:
          <<: *gpu_pod
          nodeSelector: {millpond.io/gpu: H100}
          containers:
            - <<: *gpu_container
              resources:
                limits: {nvidia.com/gpu: 1, cpu: 14, memory: 200Gi}

    - groupName: h100-2
      minReplicas: 0
      maxReplicas: 1
      labels:
        millpond.io/offering: h100-2
        millpond.io/gpu: H100
        millpond.io/hourly-usd: "13.76"  # the operator's to set
      rayStartParams: *small_object_store
      template:
        metadata: *not_evicted
        spec:
          <<: *gpu_pod
          nodeSelector: {millpond.io/gpu: H100}
          containers:
            - <<: *gpu_container
              resources:
                limits: {nvidia.com/gpu: 2, cpu: 28, memory: 400Gi}

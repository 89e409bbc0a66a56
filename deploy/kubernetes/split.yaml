# A prefill and a decode instance behind the proxy. They need the Secret split-transfer, which
# docs/deployment.md shows how to create.

apiVersion: v1
kind: Service
metadata:
  name: split-proxy
spec:
  selector: { app: split, tier: proxy }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: split-proxy
spec:
  replicas: 1
  selector:
    matchLabels: { app: split, tier: proxy }
  template:
    metadata:
      labels: { app: split, tier: proxy }
    spec:
      # The pause before SIGTERM, then --shutdown-timeout, and time to exit.
      terminationGracePeriodSeconds: 50
      # Otherwise a Service named vllm would set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: proxy
          image: vllm-backend-plugin:cpu
          command: [backend-plugin, proxy]
          args:
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=30
            # One line for each replica of the two StatefulSets.
            - --prefill=http://split-prefill-0.split-instances:8000
            - --decode=http://split-decode-0.split-instances:8000
          env:
            - name: BACKEND_PLUGIN_TRANSFER_TOKEN
              valueFrom:
                secretKeyRef: { name: split-transfer, key: token }
          ports:
            - { name: http, containerPort: 8000 }
          # The Service goes on sending requests for a moment after a pod is told to stop.
          lifecycle:
            preStop:
              exec: { command: [sleep, "5"] }
          startupProbe:
            tcpSocket: { port: http }
            periodSeconds: 2
            failureThreshold: 30
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          # /health fails while no decode instance is live, which a restart would not cure.
          livenessProbe:
            tcpSocket: { port: http }
            periodSeconds: 10
            timeoutSeconds: 5
          resources:
            requests: { cpu: 500m, memory: 1Gi }
            limits: { cpu: "1", memory: 1Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
---
# The proxy pairs single instances, so each needs a name of its own, and no load balancer.
apiVersion: v1
kind: Service
metadata:
  name: split-instances
spec:
  clusterIP: None
  # The proxy checks their health itself.
  publishNotReadyAddresses: true
  selector: { app: split, tier: instance }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: split-prefill
spec:
  serviceName: split-instances
  replicas: 1
  selector:
    matchLabels: { app: split, tier: instance, role: prefill }
  template:
    metadata:
      labels: { app: split, tier: instance, role: prefill }
    spec:
      # --shutdown-timeout, and time to exit. The proxy itself retries what a stopping pod refuses.
      terminationGracePeriodSeconds: 45
      # Otherwise a Service named vllm would set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: prefill
          image: vllm-backend-plugin:cpu
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=30
            - --kv-transfer-config
            - >-
              {"kv_connector": "MooncakeLayerwiseConnector", "kv_role": "kv_producer",
              "kv_port": 8200, "kv_load_failure_policy": "recompute"}
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: BACKEND_PLUGIN_TRANSFER_TOKEN
              valueFrom:
                secretKeyRef: { name: split-transfer, key: token }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: kv, containerPort: 8200 }
          # The port opens once the model is downloaded and loaded, which may take 20 minutes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The threads and the KV cache are sized from these limits.
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        # With several ranks, vLLM's message queues outgrow the default of 64 MiB.
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: split-decode
spec:
  serviceName: split-instances
  replicas: 1
  selector:
    matchLabels: { app: split, tier: instance, role: decode }
  template:
    metadata:
      labels: { app: split, tier: instance, role: decode }
    spec:
      # --shutdown-timeout, and time to exit. The proxy itself retries what a stopping pod refuses.
      terminationGracePeriodSeconds: 45
      # Otherwise a Service named vllm would set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: decode
          image: vllm-backend-plugin:cpu
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --host=0.0.0.0
            - --port=8000
            - --shutdown-timeout=30
            - --kv-transfer-config
            - >-
              {"kv_connector": "MooncakeLayerwiseConnector", "kv_role": "kv_consumer",
              "kv_port": 8200, "kv_load_failure_policy": "recompute"}
          env:
            - name: VLLM_HOST_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: BACKEND_PLUGIN_TRANSFER_TOKEN
              valueFrom:
                secretKeyRef: { name: split-transfer, key: token }
          ports:
            - { name: http, containerPort: 8000 }
            - { name: kv, containerPort: 8200 }
          # The port opens once the model is downloaded and loaded, which may take 20 minutes.
          startupProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 240
          readinessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /health, port: http }
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          # The threads and the KV cache are sized from these limits.
          resources:
            requests: { cpu: "4", memory: 8Gi }
            limits: { cpu: "4", memory: 8Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
            - { name: shm, mountPath: /dev/shm }
      volumes:
        - { name: cache, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
        # With several ranks, vLLM's message queues outgrow the default of 64 MiB.
        - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
---
# Mooncake picks its own ports and has no authentication, so only these pods may reach an instance.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: split-instances
spec:
  podSelector:
    matchLabels: { app: split, tier: instance }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: split }

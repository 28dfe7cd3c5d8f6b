#!/bin/bash
# Applies deploy/kubernetes to a control plane on loopback, in namespaces that enforce the `restricted` Pod Security
# level. The level applies to Pods, so the Deployment and ReplicaSet controllers run too. There is no kubelet, so the
# Pods are admitted and never started.
# Needs etcd, kube-apiserver, kube-controller-manager, kubectl, openssl and python3.
set -euo pipefail
cd "$(dirname "$0")/../kubernetes"

TIMEOUT_SECONDS=180
WORK_DIRECTORY=$(mktemp -d)
# The user's own cluster is never contacted.
export KUBECONFIG=$WORK_DIRECTORY/kubeconfig KUBECACHEDIR=$WORK_DIRECTORY/cache
server_pids=()

clean_up() {
    local status=$?
    ((status == 0)) || tail --lines 10 "$WORK_DIRECTORY"/*.log >&2 || true
    kill -KILL "${server_pids[@]}" 2>/dev/null || true
    wait 2>/dev/null
    rm -rf "$WORK_DIRECTORY"
}
trap clean_up EXIT

report_failure() { echo "FAILED: $1" >&2 && exit 1; }

# wait_until DESCRIPTION COMMAND...
wait_until() {
    local deadline=$((SECONDS + TIMEOUT_SECONDS))
    until "${@:2}" >"$WORK_DIRECTORY/last-command.log" 2>&1; do
        ((SECONDS < deadline)) || report_failure "not within $TIMEOUT_SECONDS s: $1"
        sleep 1
    done
    echo "ok: $1"
}

start_server() {
    "$@" >"$WORK_DIRECTORY/$1.log" 2>&1 &
    server_pids+=($!)
}

start_control_plane() {
    local etcd_port peer_port api_port token
    read -r etcd_port peer_port api_port < <(python3 -c 'import socket
print(*(server.getsockname()[1] for server in [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]))')
    local etcd_url=http://127.0.0.1:$etcd_port peer_url=http://127.0.0.1:$peer_port
    local signing_key=$WORK_DIRECTORY/service-account.key
    token=$(openssl rand -hex 16)
    echo "$token,admin,admin,system:masters" >"$WORK_DIRECTORY/tokens.csv"
    openssl genrsa -out "$signing_key" 2048 2>/dev/null

    start_server etcd --data-dir "$WORK_DIRECTORY/etcd" \
        --listen-client-urls "$etcd_url" --advertise-client-urls "$etcd_url" \
        --listen-peer-urls "$peer_url" --initial-advertise-peer-urls "$peer_url" --initial-cluster "default=$peer_url"
    # The endpoint reconciler refuses to advertise a loopback address.
    start_server kube-apiserver --etcd-servers "$etcd_url" --cert-dir "$WORK_DIRECTORY" \
        --bind-address 127.0.0.1 --secure-port "$api_port" \
        --advertise-address 127.0.0.1 --endpoint-reconciler-type none --service-cluster-ip-range 10.0.0.0/24 \
        --token-auth-file "$WORK_DIRECTORY/tokens.csv" --authorization-mode RBAC \
        --service-account-issuer "https://127.0.0.1:$api_port" \
        --service-account-key-file "$signing_key" --service-account-signing-key-file "$signing_key"
    {
        kubectl config set-cluster test --server "https://127.0.0.1:$api_port" \
            --certificate-authority "$WORK_DIRECTORY/apiserver.crt"
        kubectl config set-credentials admin --token "$token"
        kubectl config set-context test --cluster test --user admin
        kubectl config use-context test
    } >/dev/null
    wait_until "$(kube-apiserver --version) is ready" kubectl get --raw /readyz
    start_server kube-controller-manager --kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false \
        --controllers deployment-controller,replicaset-controller,serviceaccount-controller
}

create_restricted_namespace() {
    kubectl create namespace "$1" >/dev/null
    kubectl label namespace "$1" pod-security.kubernetes.io/{enforce,warn}=restricted >/dev/null
}

# has_pod_count NAMESPACE COUNT
has_pod_count() {
    [[ $(kubectl --namespace "$1" get pods --output name | wc --lines) == "$2" ]]
}

# expect_admitted KUSTOMIZATION POD_COUNT
expect_admitted() {
    create_restricted_namespace "$1"
    kubectl --namespace "$1" apply --kustomize "$1" --validate=strict --warnings-as-errors >/dev/null
    wait_until "$1: $2 of $2 Pods are admitted" has_pod_count "$1" "$2"
    local policy
    policy=$(kubectl --namespace "$1" get pods --output 'jsonpath={.items[0].spec.initContainers[0].restartPolicy}')
    [[ $policy == Always ]] || report_failure "$1: the proxy's restartPolicy is \"$policy\", so it is not a sidecar"
}

has_pod_security_failure() {
    kubectl --namespace "$1" get replicasets --output 'jsonpath={.items[*].status.conditions[*].message}' |
        grep 'violates PodSecurity "restricted:latest": allowPrivilegeEscalation.*"waspy-proxy"'
}

# Proves that the level is enforced: one changed field of the proxy's container must keep its Pod from being created.
expect_violation_refused() {
    create_restricted_namespace violation
    kubectl kustomize sidecar |
        kubectl patch --local --filename - --output yaml --type json --patch '[{ "op": "replace", "value": true,
            "path": "/spec/template/spec/initContainers/0/securityContext/allowPrivilegeEscalation" }]' |
        kubectl --namespace violation apply --filename - >"$WORK_DIRECTORY/violation.log" 2>&1
    wait_until "a Pod with allowPrivilegeEscalation is refused" has_pod_security_failure violation
    has_pod_count violation 0 || report_failure "a Pod with allowPrivilegeEscalation was created"
}

start_control_plane
expect_admitted sidecar 1
expect_admitted replicas 3
expect_violation_refused

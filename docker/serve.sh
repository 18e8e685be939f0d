#!/bin/bash
# The first process of each container in docker-compose.yml: `serve ROLE`. Every step is harmless to repeat.
# The container's host name is the member's name, and its folder is `home`, on its own volume.
set -euo pipefail
shopt -s nullglob

fail() {
    echo "error: $*" >&2
    exit 2
}

# Each folder in /invites is a volume that one member shares with the gateway.
invite_members() {
    for folder in /invites/*; do
        name=${folder##*/}
        role=(--role peer --records "$FEDLEDGER_RECORDS")
        [[ $name != aggregator-* ]] || role=(--role aggregator)
        [[ -e $folder/invite ]] || fedledger invite "$name" "${role[@]}" --out "$folder/invite" --home home
    done
}

# The budget is booked to the peer's name, so that renaming its file does not reset it.
join_as_peer() {
    [[ -r /data && -x /data ]] || fail "user $UID cannot read the data folder of $HOSTNAME. Set FEDLEDGER_USER to its owner."
    files=(/data/*.npz)
    case ${#files[@]} in
        0) source="shard $1 of the public data" data=(--shard "$1") ;;
        1) source="its own .npz file" data=(--data "${files[0]}" --dataset "$HOSTNAME") ;;
        *) fail "the data folder of $HOSTNAME holds ${#files[@]} .npz files. Leave one." ;;
    esac
    if [[ -s source && $(<source) != "$source" ]]; then
        fail "$HOSTNAME joined with $(<source), and would now train on $source. Set FEDLEDGER_DATA as at the first start."
    fi
    echo "$HOSTNAME trains on $source." >&2
    fedledger join /invite/invite "${data[@]}" --ceiling "$FEDLEDGER_CEILING" --wait 300 --home home
    echo "$source" >source
}

rm -f home/alive # The last start's would pass the health check.
options=(--home home --log "$FEDLEDGER_LOG")

# The chain and Kubo's API listen under names that exist on the owner's network alone.
case $1 in
    chain) exec fedledger chain --listen chain:8545 "${options[@]}" ;;
    ipfs) exec fedledger ipfs --listen ipfs-api:5001 --swarm-port 4001 --swarm-key /swarm/key "${options[@]}" ;;
    gateway)
        fedledger create /plan.toml --host gateway --host localhost --port 8443 --start-with 6 --home home \
            --rpc http://chain:8545 --ipfs http://ipfs-api:5001 --swarm ipfs:4001 --swarm-key /swarm/key
        invite_members
        ;;
    aggregator) fedledger join /invite/invite --host "$HOSTNAME" --wait 300 --home home ;;
    peer) join_as_peer "$2" ;;
    *) fail "there is no role $1." ;;
esac
exec fedledger node "${options[@]}"

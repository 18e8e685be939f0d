"""IPFS: verified blobs, sealing, and the local Kubo node."""

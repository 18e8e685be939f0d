"""A federation across organisations: the gateway, invites, and each member's own folder and node."""

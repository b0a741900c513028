"""Stand-ins for Pulumi's command and docker plugins, for machines that cannot install those."""

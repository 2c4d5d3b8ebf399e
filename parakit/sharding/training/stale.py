"""The former place of `parakit.sharding.stale`."""

from parakit.sharding.stale import trained_parameter as trained_parameter

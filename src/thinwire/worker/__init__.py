"""Life inside one rank."""

"""Statistics on an audit's rows, and the one rule for what they prove. Nothing here needs torch."""

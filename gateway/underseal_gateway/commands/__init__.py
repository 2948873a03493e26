"""Commands that run beside the gateway. The serving process never imports them."""

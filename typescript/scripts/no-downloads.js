/** In the bundle, dcap-qvl has no code to download collateral. The node's evidence carries it. */

export {};

import { bundleVendors } from "../scripts/vendors.js";

export const setup = () => bundleVendors();

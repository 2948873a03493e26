import { execSync } from "node:child_process";

export const setup = () => void execSync("npm run --silent build", { stdio: "inherit" });

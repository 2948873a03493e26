// Rewrites each compose file in a JSON list as SecretVM's deployment does.
import { readFileSync } from "node:fs";
import { parse, stringify } from "yaml";

function deploy(text) {
  const root = parse(text);
  for (const service of Object.values(root.services ?? {})) service.env_file = ["usr/.env"];
  return stringify(root);
}

console.log(JSON.stringify(JSON.parse(readFileSync(0, "utf8")).map(deploy)));

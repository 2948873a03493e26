// Cloudflare's privacypass-ts as a client of our issuer, or as an issuer and origin for our client.
import { createServer } from "node:http";
import { buffer } from "node:stream/consumers";
import {
  AuthorizationHeader,
  genericBatched,
  publicVerif,
  TOKEN_TYPES,
  WWWAuthenticateHeader,
} from "@cloudflare/privacypass-ts";

const MODE = publicVerif.BlindRSAMode.PSS;
const TYPE = TOKEN_TYPES.BLIND_RSA;

// Prints an Authorization value for one token fetched alone, and for three fetched in a batch.
async function client(issuer, apiKey, wwwAuthenticate) {
  const [{ challenge }] = WWWAuthenticateHeader.parse(wwwAuthenticate);
  const where = new URL("/.well-known/private-token-issuer-directory", issuer);
  const directory = await (await fetch(where)).json();
  const key = new Uint8Array(Buffer.from(directory["token-keys"][0]["token-key"], "base64url"));

  async function post(type, body) {
    const response = await fetch(new URL(directory["issuer-request-uri"], where), {
      method: "POST",
      headers: { authorization: `Bearer ${apiKey}`, "content-type": `application/${type}-request` },
      body,
    });
    const got = `${response.status} ${response.headers.get("content-type")}`;
    if (got !== `200 application/${type}-response`) throw new Error(got);
    return new Uint8Array(await response.arrayBuffer());
  }

  const clients = Array.from({ length: 4 }, () => new publicVerif.Client(MODE));
  const [single, ...rest] = await Promise.all(
    clients.map((each) => each.createTokenRequest(challenge, key)),
  );
  const batch = new genericBatched.BatchedTokenRequest(
    rest.map((request) => new genericBatched.TokenRequest(request)),
  );
  const answers = genericBatched.GenericBatchTokenResponse.deserialize(
    await post("private-token-generic-batch", batch.serialize()),
  );
  const responses = [
    clients[0].deserializeTokenResponse(await post("private-token", single.serialize())),
    ...answers.tokenResponses.map((each) => each.tokenResponse),
  ];
  for (const [i, response] of responses.entries()) {
    console.log(new AuthorizationHeader(await clients[i].finalize(response)).toString());
  }
}

// Prints its address and key. `/token-request` issues batches; any other path verifies a token.
async function issuer() {
  const { privateKey, publicKey } = await publicVerif.Issuer.generateKey(MODE, {
    modulusLength: 2048,
    publicExponent: Uint8Array.of(1, 0, 1),
  });
  const batches = new genericBatched.Issuer(
    new publicVerif.Issuer(MODE, "issuer.example", privateKey, publicKey),
  );
  const server = createServer(async (request, response) => {
    if (request.url === "/token-request") {
      const body = new Uint8Array(await buffer(request));
      const answer = await batches.issue(genericBatched.BatchedTokenRequest.deserialize(body));
      response.setHeader("content-type", "application/private-token-generic-batch-response");
      response.end(answer.serialize());
    } else {
      const [{ token }] = AuthorizationHeader.parse(TYPE, request.headers.authorization);
      response.statusCode = (await new publicVerif.Origin(MODE).verify(token, publicKey)) ? 200 : 401;
      response.end();
    }
  });
  const spki = Buffer.from(await publicVerif.getPublicKeyBytes(publicKey)).toString("hex");
  server.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${server.address().port}`, spki));
}

const [role, ...parameters] = process.argv.slice(2);
await { client, issuer }[role](...parameters);

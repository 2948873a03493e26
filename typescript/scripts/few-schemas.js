/** What dcap-qvl imports in the bundle. Its `require` would bring every schema, as CommonJS. */

export { BasicConstraints, Certificate, CertificateList, KeyUsage } from "@peculiar/asn1-x509";
